# vLLM on the CPU and its sidecar, which share one tmpfs volume. vLLM's image is unchanged. See docs/containers.md.
#
#   docker compose up                     one pair, on port 8000
#   docker compose --profile shared up    also a second pair, on port 8001, and a Valkey between the two

x-confined: &confined
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  restart: unless-stopped

x-sidecar: &sidecar
  <<: *confined
  image: kvsidecar
  pull_policy: never
  read_only: true
  environment:
    KVSIDECAR_SIZE: 1GiB
    # Until the profile starts Valkey, this tier is down and the pool serves alone.
    KVSIDECAR_TIER: valkey://valkey:6379
  networks: [stores]
  # Longer than the 20 s that queued writes to a tier may take.
  stop_grace_period: 30s

x-engine: &engine
  <<: *confined
  image: ${ENGINE_IMAGE:-vllm/vllm-openai-cpu:v0.36.0}
  depends_on:
    shim: {condition: service_completed_successfully}
  # Any user will do. The sidecar's group is what opens the socket and the pool.
  user: "1000:65532"
  environment:
    HOME: /tmp
    USER: engine
    PYTHONPATH: /opt/kvsidecar
    VLLM_NO_USAGE_STATS: "1"
  entrypoint: [vllm, serve]
  command:
    - ${MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}
    - --dtype=float32
    - --enforce-eager
    - --max-model-len=4096
    - --kv-cache-memory-bytes=536870912
    - --gpu-memory-utilization=0.1
    - --enable-prompt-tokens-details
    - >-
      --kv-transfer-config={"kv_connector": "KVSidecarConnector",
      "kv_connector_module_path": "kvsidecar.engines.vllm", "kv_role": "kv_both"}

x-memory: &memory
  driver_opts:
    type: tmpfs
    device: tmpfs
    # The pool, and what the engine itself keeps in /dev/shm.
    o: size=2g,gid=65532,mode=0770

services:
  sidecar:
    <<: *sidecar
    build:
      context: ..
      dockerfile: sidecar/Dockerfile
      target: sidecar
    volumes: ["memory:/dev/shm"]

  # It copies the Python package from the sidecar's image to where the engines find it, and exits.
  shim:
    <<: *confined
    image: kvsidecar
    pull_policy: never
    restart: "no"
    network_mode: none
    healthcheck: {disable: true}
    entrypoint: [cp, -R, --remove-destination, /opt/kvsidecar/., /shim]
    volumes: ["shim:/shim"]

  engine:
    <<: *engine
    volumes: ["memory:/dev/shm", "shim:/opt/kvsidecar:ro"]
    ports: ["127.0.0.1:${PORT:-8000}:8000"]

  sidecar-2:
    <<: *sidecar
    profiles: [shared]
    volumes: ["memory-2:/dev/shm"]

  engine-2:
    <<: *engine
    profiles: [shared]
    volumes: ["memory-2:/dev/shm", "shim:/opt/kvsidecar:ro"]
    ports: ["127.0.0.1:${PORT_2:-8001}:8000"]

  valkey:
    <<: *confined
    profiles: [shared]
    image: ${VALKEY_IMAGE:-valkey/valkey:9}
    user: "999:999"
    read_only: true
    # It has no password, and only the sidecars are on its network.
    command: [valkey-server, --protected-mode, "no", --save, "", --maxmemory, 2gb, --maxmemory-policy, allkeys-lru]
    networks: [stores]

volumes:
  memory: *memory
  memory-2: *memory
  shim:

networks:
  stores:
    internal: true
