# Use this in place of capture-job.yaml and deployment.yaml to have no separate step. The first pod on each kind of node
# captures before it serves, and later pods find its archive. Every pod can then write the volume of archives.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: model
spec:
  progressDeadlineSeconds: 7200
  selector:
    matchLabels: {app: model}
  template:
    metadata:
      labels: {app: model}
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "8000"
        prometheus.io/path: /metrics
    spec:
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
      initContainers:
        - name: capture
          image: my-engine:1
          # A failed capture must not keep the pod from serving.
          command:
            - sh
            - -c
            - medusa capture -o /archives/ --if-missing --timeout 1800 -- "$@" || echo "The engine will start normally."
            - sh
          args: &engine [vllm, serve, /models/model]
          resources:
            limits: {nvidia.com/gpu: 1}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: archives, mountPath: /archives}
            - {name: models, mountPath: /models, readOnly: true}
            - {name: home, mountPath: /home/engine}
            - {name: tmp, mountPath: /tmp}
            - {name: shm, mountPath: /dev/shm}
      containers:
        - name: engine
          image: my-engine:1
          command: [medusa, run, /archives/, --report, /tmp/medusa.json, --]
          args: *engine
          ports:
            - {name: http, containerPort: 8000}
          # Without an archive that fits, the engine starts normally, so this allows the time of a normal start.
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 1
            failureThreshold: 1800
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 1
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
        - {name: archives, persistentVolumeClaim: {claimName: medusa-archives}}
        - {name: models, persistentVolumeClaim: {claimName: models, readOnly: true}}
        - {name: home, emptyDir: {}}
        - {name: tmp, emptyDir: {}}
        - {name: shm, emptyDir: {medium: Memory}}
