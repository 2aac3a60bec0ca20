apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: tokenweir
spec:
  maxUnavailable: 1
  # Pods are not ready while the model servers are down, and that should not hold up a node's drain.
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {app.kubernetes.io/name: tokenweir}
