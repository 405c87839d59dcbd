apiVersion: apps/v1
kind: Deployment
metadata:
  name: engine
spec:
  template:
    spec:
      initContainers:
        - name: kvsidecar
          image: kvsidecar-mooncake
          env:
            - {name: KVSIDECAR_TIER, value: "mooncake://mooncake-master:50051"}
