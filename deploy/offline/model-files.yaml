apiVersion: apps/v1
kind: Deployment
metadata:
  name: tokenweir
spec:
  template:
    spec:
      containers:
        - name: tokenweir
          env:
            - {name: HF_HUB_OFFLINE, value: "1"}
          volumeMounts:
            - {name: model-files, mountPath: /models, readOnly: true}
      volumes:
        - name: model-files
          persistentVolumeClaim: {claimName: model-files, readOnly: true}
