# Installs what runs beside vLLM in a fleet: its router, and NIXL in $KVSIDECAR_DEV_NIXL, for a test to put on its path.
export KVSIDECAR_DEV_NIXL="$CACHE/nixl"

install_router() {
    engines_pip vllm-router==0.1.17
}

install_nixl() {
    say "installing NIXL"
    rm -rf "$KVSIDECAR_DEV_NIXL"
    # Their declared dependencies would pull in a CUDA build of torch.
    engines_pip --target "$KVSIDECAR_DEV_NIXL" --no-deps nixl==1.5.2 nixl-cu12==1.5.2
}

set_up_fleet() {
    once "$ENGINES/.router.done" install_router
    once "$KVSIDECAR_DEV_NIXL/.done" install_nixl
}
