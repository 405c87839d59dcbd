# docs/kubernetes.md explains these.

# The cache's memory. The volume's size and the sidecar's memory limit follow from it.
size: 16Gi
pageSize: 256Ki
# The sidecar's memory beside the pool and its index.
overhead: 512Mi
cpu: 500m

# The sidecar's image, where your cluster can pull it.
image: kvsidecar
imagePullPolicy: IfNotPresent
imagePullSecrets: []

# The stores behind the pool, fastest first, such as valkey://valkey:6379?password_env=VALKEY_PASSWORD.
tiers: []
# Secrets whose entries become the sidecar's environment variables.
secrets: []
# Other flags of `kvsidecar serve`, such as max-age: 24h, or quota: [a=4Gi].
settings: {}
# The engine stops first. Then the sidecar's queued writes to tiers may take its `drain`, 20 s by default.
terminationGracePeriodSeconds: 60

podMonitor:
  enabled: false
  labels: {}

# One sidecar for all the engines of a node. It needs the `privileged` Pod Security level.
perNode:
  enabled: false
  # Set this to false in each further release that uses the same sidecars.
  install: true
  hostPath: /dev/shm/kvsidecar-node

# Whether the engine listens on IPv6. The sidecar always listens on both families.
ipv6: false
nodeSelector: {}
tolerations:
  - {key: nvidia.com/gpu, operator: Exists}

engine:
  # vllm, sglang, or custom for a command of your own.
  kind: vllm
  image: vllm/vllm-openai:v0.36.0
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  replicas: 1
  command: []
  args: []
  env: []
  # Secrets whose entries become the engine's environment variables, such as HF_TOKEN.
  secrets: []
  labels: {}
  # What the engine itself keeps in /dev/shm.
  sharedMemory: 4Gi
  resources:
    requests: {cpu: "4", memory: 16Gi}
    limits: {nvidia.com/gpu: 1}
  volumes: []
  volumeMounts: []
