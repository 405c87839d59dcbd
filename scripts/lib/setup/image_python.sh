# Sets up the vLLM of $ENGINES once more, with the Python that vLLM's image has. Call it after `set_up_engines`.
IMAGE_PYTHON="$CACHE/engines/vllm-$VLLM_VERSION-python-3.14"

install_image_python() {
    say "installing vLLM $VLLM_VERSION with Python 3.14"
    rm -rf "$IMAGE_PYTHON"
    micromamba create --yes --quiet --prefix "$IMAGE_PYTHON" --override-channels --channel conda-forge \
        'python=3.14=*_cp314' 'pytorch=2.13.0=cpu_mkl*' torchvision libnuma uv
    # The same releases of the same packages, less those that conda-forge has given.
    "$ENGINES/bin/uv" pip freeze --quiet --python "$ENGINES/bin/python" | grep -v ' @ \|^torch' >"$IMAGE_PYTHON/wanted.txt"
    ENGINES="$IMAGE_PYTHON" engines_pip --no-deps --requirement "$IMAGE_PYTHON/wanted.txt" triton==3.9.0
    # The kernels use Python's stable ABI.
    cp --archive "$ENGINES"/lib/python3.12/site-packages/vllm/_C*.abi3.so "$IMAGE_PYTHON/lib/python3.14/site-packages/vllm"
    "$IMAGE_PYTHON/bin/python" -c 'import torch, vllm._C'
}

set_up_image_python() {
    once "$IMAGE_PYTHON/.done" install_image_python "$ENGINES/.vllm.done"
}
