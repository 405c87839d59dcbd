# A Valkey that the engines' sidecars share.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources: [valkey.yaml]
patches:
  - path: sidecar.yaml
