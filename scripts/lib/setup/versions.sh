# Which releases of the engines to use. $KVSIDECAR_DEV_ENGINES is `newest`, `oldest` or `VLLM,SGLANG,LMCACHE`.
OLDEST_ENGINES=0.33.0,0.5.23,0.5.6
NEWEST_ENGINES=0.36.0,1.0.1,0.5.7.post1

case "${KVSIDECAR_DEV_ENGINES:-newest}" in
newest) versions="$NEWEST_ENGINES" ;;
oldest) versions="$OLDEST_ENGINES" ;;
[0-9]*,[0-9]*,[0-9]*) versions="$KVSIDECAR_DEV_ENGINES" ;;
*)
    echo "error: KVSIDECAR_DEV_ENGINES is '$KVSIDECAR_DEV_ENGINES': use newest, oldest," \
        "or the versions of vLLM, SGLang and LMCache, as in $NEWEST_ENGINES" >&2
    exit 2
    ;;
esac
IFS=, read -r VLLM_VERSION SGLANG_VERSION LMCACHE_VERSION <<<"$versions"
