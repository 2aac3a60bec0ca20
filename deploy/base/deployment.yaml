apiVersion: apps/v1
kind: Deployment
metadata:
  name: tokenweir
spec:
  # The autoscaler sets the number of replicas.
  strategy:
    rollingUpdate: {maxUnavailable: 0}
  selector:
    matchLabels: {app.kubernetes.io/name: tokenweir}
  template:
    metadata:
      labels: {app.kubernetes.io/name: tokenweir}
    spec:
      # Otherwise the Service named tokenweir sets TOKENWEIR_PORT to tcp://ADDRESS:8400.
      enableServiceLinks: false
      automountServiceAccountToken: false
      # The pause before the stop, plus `shutdown_grace`, plus a margin for the last error events.
      terminationGracePeriodSeconds: 80
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/name: tokenweir}
      containers:
        - name: tokenweir
          image: tokenweir
          args: [serve, --config, /etc/tokenweir/config.yaml]
          env:
            - {name: TOKENWEIR_API_KEY_FILE, value: /etc/tokenweir-keys/keys}
            # With a store in each pod, a stored response's id would be known only to the pod that made it.
            - name: VALKEY_PASSWORD
              valueFrom:
                secretKeyRef: {name: valkey, key: password}
            - {name: TOKENWEIR_STORE, value: "valkey://:$(VALKEY_PASSWORD)@valkey:6379"}
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: {name: tokenweir, key: hf-token, optional: true}
          ports:
            - {name: http, containerPort: 8400}
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 1
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /ready, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          lifecycle:
            # After SIGTERM connections are refused, so go on serving until the Service has dropped this endpoint.
            preStop:
              exec:
                command: [sleep, "10"]
          resources:
            # One process uses about one core. A CPU limit would put pauses into every stream.
            requests: {cpu: "1", memory: 1Gi}
            limits: {memory: 2Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            # Neither has a subPath, with which the file would never change.
            - {name: config, mountPath: /etc/tokenweir, readOnly: true}
            - {name: keys, mountPath: /etc/tokenweir-keys, readOnly: true}
            - {name: cache, mountPath: /cache}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: config, configMap: {name: tokenweir}}
        - name: keys
          secret: {secretName: tokenweir, items: [{key: keys, path: keys}]}
        - {name: cache, emptyDir: {}}
        - {name: tmp, emptyDir: {}}
