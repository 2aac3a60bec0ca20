apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: tokenweir
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: tokenweir}
  minReplicas: 2
  maxReplicas: 16
  metrics:
    # A stream stays on its pod, so new pods have to come well before the core is full.
    - type: Resource
      resource:
        name: cpu
        target: {type: Utilization, averageUtilization: 60}
