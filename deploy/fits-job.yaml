# Succeeds if the volume has an archive for this machine and command. It starts no engine and writes nothing, so it can
# guard a rollout. Its image, args and env must be those of the Deployment.
apiVersion: batch/v1
kind: Job
metadata:
  name: model-fits
spec:
  backoffLimit: 0
  template:
    spec:
      restartPolicy: Never
      # An archive fits one GPU model and driver. With several node pools, run this Job once on each.
      # nodeSelector: {nvidia.com/gpu.product: NVIDIA-H100-80GB-HBM3}
      automountServiceAccountToken: false
      # A Service named vllm or medusa would otherwise set variables that those programs read.
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: fits
          image: my-engine:1
          command: [medusa, fits, /archives/, --]
          args: [vllm, serve, /models/model]
          resources:
            limits: {nvidia.com/gpu: 1}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: archives, mountPath: /archives, readOnly: true}
            - {name: models, mountPath: /models, readOnly: true}
            - {name: home, mountPath: /home/engine}
            - {name: tmp, mountPath: /tmp}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - {name: archives, persistentVolumeClaim: {claimName: medusa-archives, readOnly: true}}
        - {name: models, persistentVolumeClaim: {claimName: models, readOnly: true}}
        - {name: home, emptyDir: {}}
        - {name: tmp, emptyDir: {}}
        - {name: shm, emptyDir: {medium: Memory}}
