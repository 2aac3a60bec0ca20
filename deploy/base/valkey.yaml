# The one store of all the gateways: stored responses, remembered turns, and what each key has used.
# It keeps them on a volume, so that ids outlive its pod. That volume holds conversations.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: valkey
spec:
  strategy: {type: Recreate}  # two at once would each have half of the entries
  selector:
    matchLabels: {app.kubernetes.io/name: valkey}
  template:
    metadata:
      labels: {app.kubernetes.io/name: valkey}
    spec:
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 999
        fsGroup: 999
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: valkey
          image: valkey/valkey:8
          args: [
            --dir, /data, --appendonly, "yes", --save, "",
            --maxmemory, 1gb, --maxmemory-policy, allkeys-lru,
            --requirepass, $(PASSWORD),
          ]
          env:
            - name: PASSWORD
              valueFrom:
                secretKeyRef: {name: valkey, key: password}
          ports:
            - {name: valkey, containerPort: 6379}
          readinessProbe:
            tcpSocket: {port: valkey}
          resources:
            requests: {cpu: 100m, memory: 1Gi}
            limits: {memory: 2Gi}  # it forks to compact its file
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: data, mountPath: /data}
      volumes:
        - {name: data, persistentVolumeClaim: {claimName: valkey}}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: valkey
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: {storage: 4Gi}  # the file grows to twice the data, and is then written again beside itself
---
apiVersion: v1
kind: Service
metadata:
  name: valkey
spec:
  selector: {app.kubernetes.io/name: valkey}
  ports:
    - {name: valkey, port: 6379, targetPort: valkey}
