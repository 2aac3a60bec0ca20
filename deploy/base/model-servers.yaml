# Headless, so that its name gives the address of each model server. Change the selector to match your pods.
apiVersion: v1
kind: Service
metadata:
  name: model-servers
spec:
  clusterIP: None
  selector: {app.kubernetes.io/name: vllm}
  ports:
    - {name: http, port: 8000}
