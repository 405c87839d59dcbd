# docs/kubernetes.md explains these.

# The running sidecars take changes to this first group, and no pod is replaced.

# The cache's memory. It is in this group only if maxSize is set.
size: 16Gi
# The stores behind the pool, fastest first, such as valkey://valkey:6379?password_file=/etc/kvsidecar/password.
tiers: []
# Other flags of `kvsidecar serve`, such as max-age: 24h, or quota: [a=4Gi].
settings: {}
disk:
  # A tier on the volume below, such as 500Gi. It comes before the other tiers.
  size: ""
  # More options of that tier, such as write_rate: 7TB/day.
  options: {}
  # Any source of a volume, such as persistentVolumeClaim: {claimName: kv}. Changing it replaces the pods.
  volume: {}

# A change to what follows replaces the pods that it concerns.

# The most that size may become. The memory volume and the sidecar's memory limit follow from it, or else from size.
maxSize: ""
pageSize: 256Ki
# The sidecar's memory beside the pool and its index.
overhead: 512Mi
cpu: 500m
# By default there is none, unless the engine has one. Then it is 4, or cpu if that is more.
cpuLimit: ""

# The sidecar's image, where your cluster can pull it.
image: kvsidecar
imagePullPolicy: IfNotPresent
imagePullSecrets: []

# The Secret whose entries are the sidecar's files in /etc/kvsidecar, by default RELEASE-kvsidecar-files.
# You can make it and edit it at any time.
filesSecret: ""
# Secrets whose entries become the sidecar's environment variables.
secrets: []
env: []
volumes: []
volumeMounts: []
securityContext:
  allowPrivilegeEscalation: false
  capabilities: {drop: [ALL]}
  readOnlyRootFilesystem: true
# The engine stops first. Then the sidecar's queued writes to tiers may take its `drain`, 20 s by default.
terminationGracePeriodSeconds: 60

podMonitor:
  enabled: false
  labels: {}
prometheusRule:
  enabled: false
  labels: {}
  # The job that scrapes the sidecars, if that is not the PodMonitor's.
  job: ""

# One sidecar for all the engines of a node. It needs the `privileged` Pod Security level.
perNode:
  enabled: false
  # Set this to false in each further release that uses the same sidecars.
  install: true
  hostPath: /dev/shm/kvsidecar-node

# Whether the engine listens on IPv6. The sidecar always listens on both families.
ipv6: false
service:
  type: ClusterIP
  annotations: {}
serviceAccount:
  create: false
  # By default the release's name if the chart creates it, and otherwise the namespace's default account.
  name: ""
  annotations: {}
  automount: false
# By default an old pod stops before its successor starts, so that an upgrade needs no spare GPU.
strategy: {}
annotations: {}
podAnnotations: {}
podLabels: {}
podSecurityContext:
  runAsNonRoot: true
  runAsUser: 65532
  runAsGroup: 65532
  fsGroup: 65532
  # Otherwise each mount changes the ctime of every file on a volume, and weights then look as if they had changed.
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
priorityClassName: ""
runtimeClassName: ""
schedulerName: ""
nodeSelector: {}
affinity: {}
topologySpreadConstraints: []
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
  # The settings of kvsidecar's module in the engine, such as chunk_tokens: 256.
  connector: {}
  # For vLLM: kv_both, or kv_producer for a prefiller and kv_consumer for a decoder.
  role: kv_both
  env: []
  # Secrets whose entries become the engine's environment variables, such as HF_TOKEN.
  secrets: []
  labels: {}
  # What the engine itself keeps in /dev/shm.
  sharedMemory: 4Gi
  resources:
    requests: {cpu: "4", memory: 16Gi}
    limits: {nvidia.com/gpu: 1}
  securityContext:
    allowPrivilegeEscalation: false
    capabilities: {drop: [ALL]}
  # The source of the volume to which it downloads its model, such as persistentVolumeClaim: {claimName: models}.
  home: {}
  volumes: []
  volumeMounts: []
