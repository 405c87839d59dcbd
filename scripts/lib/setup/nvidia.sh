# Installs what builds and checks the gather kernel without a GPU into $KVSIDECAR_DEV_NVIDIA.
export KVSIDECAR_DEV_NVIDIA="$CACHE/nvidia"

install_nvidia() {
    say "installing NVIDIA's compiler, assembler and header"
    rm -rf "$KVSIDECAR_DEV_NVIDIA"
    # The compiler is old, since a driver refuses PTX that is newer than itself.
    "$VENV/bin/pip" install --quiet --no-deps --target "$KVSIDECAR_DEV_NVIDIA" \
        nvidia-cuda-nvrtc-cu12==12.1.105 nvidia-cuda-nvcc-cu12==12.8.93 nvidia-cuda-runtime-cu12==12.8.90
}

set_up_nvidia() {
    set_up_venv test
    once "$KVSIDECAR_DEV_NVIDIA/.done" install_nvidia
}
