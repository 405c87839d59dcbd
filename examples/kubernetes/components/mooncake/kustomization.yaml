# A Mooncake Store that the engines' sidecars share, over TCP.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources: [master.yaml, memory.yaml]
patches:
  - path: sidecar.yaml
