# The archives of all models, GPUs and drivers. Pods on every node mount it.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: medusa-archives
spec:
  accessModes: [ReadWriteMany]
  # Unless the default class allows that mode, name one that does.
  # storageClassName: nfs
  resources:
    requests: {storage: 20Gi}
