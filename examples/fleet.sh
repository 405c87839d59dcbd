#!/usr/bin/env bash
# Two vLLM engines on one machine, each with a sidecar, behind vllm-router on port 8000. Ctrl-C ends them all.
#
#   routed  Two replicas. The router follows their KV events, and sends a request where its prefix is cached.
#   split   A prefiller and a decoder. The KV goes from one to the other through Valkey.
#
# It needs kvsidecar, vLLM and `pip install vllm-router`, and for `split` also valkey-server. Engine N gets GPU N.
set -euo pipefail
[[ $# -ge 2 && "$1" =~ ^(routed|split)$ ]] || { echo "usage: $0 routed|split MODEL [VLLM_OPTION...]" >&2; exit 2; }
mode="$1"
model="$2"
shift 2
block_size="${BLOCK_SIZE:-16}"
folder="${FOLDER:-/dev/shm/kvsidecar-fleet}"
mkdir -p "$folder"
trap 'kill $(jobs -p)' EXIT

# sidecar N [FLAG...]
sidecar() {
    kvsidecar serve --socket "$folder/$1.sock" --pool "$folder/$1.pool" --size "${SIZE:-4GiB}" --http off "${@:2}" &
}

# engine N ROLE [VLLM_OPTION...]
engine() {
    local connector='"kv_connector": "KVSidecarConnector", "kv_connector_module_path": "kvsidecar.engines.vllm"'
    CUDA_VISIBLE_DEVICES="${CUDA_VISIBLE_DEVICES-$1}" KVSIDECAR_SOCKET="$folder/$1.sock" \
        vllm serve "$model" --host 127.0.0.1 --port "810$1" --block-size "$block_size" \
        --kv-transfer-config "{$connector, \"kv_role\": \"$2\"}" "${@:3}" &
}

router=(vllm-router --host 127.0.0.1 --port 8000 --prometheus-host 127.0.0.1 --worker-startup-check-interval 1)
if [[ "$mode" == routed ]]; then
    router+=(--policy kv_aware --kv-event-model "$model" --kv-event-block-size "$block_size")
    router+=(--worker-urls http://127.0.0.1:8100 http://127.0.0.1:8101)
    for n in 0 1; do
        sidecar "$n"
        engine "$n" kv_both --kv-events-config "{\"enable_kv_cache_events\": true, \"endpoint\": \"tcp://*:556$n\"}" "$@"
        router+=(--kv-event-source "http://127.0.0.1:810$n=tcp://127.0.0.1:556$n")
    done
else
    valkey-server --bind 127.0.0.1 --port 6390 --save '' --maxmemory "${VALKEY_SIZE:-4gb}" \
        --maxmemory-policy allkeys-lru &
    sidecar 0 --tier valkey://127.0.0.1:6390
    sidecar 1 --tier valkey://127.0.0.1:6390
    engine 0 kv_producer "$@"
    engine 1 kv_consumer "$@"
    router+=(--vllm-pd-disaggregation --prefill http://127.0.0.1:8100 --decode http://127.0.0.1:8101)
fi

# The router can be restarted alone.
while true; do
    "${router[@]}" &
    wait $! || sleep 1
done
