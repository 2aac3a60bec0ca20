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
            - name: VALKEY_PASSWORD
              valueFrom:
                secretKeyRef: {name: valkey, key: password}
            - {name: TOKENWEIR_STORE, value: "valkey://:$(VALKEY_PASSWORD)@valkey:6379"}
