# One sidecar on each node, for all the engines there. Its hostPath needs the `privileged` Pod Security level.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../overlays/vllm, sidecar.yaml]
patches:
  - path: engine.yaml
