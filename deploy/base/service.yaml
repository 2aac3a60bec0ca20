apiVersion: v1
kind: Service
metadata:
  name: tokenweir
spec:
  selector: {app.kubernetes.io/name: tokenweir}
  ports:
    - {name: http, port: 8400, targetPort: http}
