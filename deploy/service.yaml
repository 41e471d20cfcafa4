# The address at which clients in the cluster reach the Deployment.
apiVersion: v1
kind: Service
metadata:
  name: model
  labels: {app: model}
spec:
  selector: {app: model}
  ports:
    - {name: http, port: 8000, targetPort: http}
