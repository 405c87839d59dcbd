apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: kvsidecar
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: engine
  podMetricsEndpoints:
    - port: kvsidecar
      path: /metrics
