# Installs Triton into $KVSIDECAR_DEV_TRITON, for a command to put on its Python path.
# SGLang and vLLM's V2 model runner need it. Without it, vLLM 0.33 uses its V1 runner.
export KVSIDECAR_DEV_TRITON="$CACHE/triton"

install_triton() {
    say "installing Triton"
    rm -rf "$KVSIDECAR_DEV_TRITON"
    engines_pip --target "$KVSIDECAR_DEV_TRITON" --no-deps triton==3.9.0
}

set_up_triton() {
    once "$KVSIDECAR_DEV_TRITON/.done" install_triton
}
