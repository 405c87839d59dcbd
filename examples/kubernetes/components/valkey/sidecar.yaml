apiVersion: apps/v1
kind: Deployment
metadata:
  name: engine
spec:
  template:
    spec:
      initContainers:
        - name: kvsidecar
          env:
            - {name: KVSIDECAR_TIER, value: "valkey://valkey:6379"}
