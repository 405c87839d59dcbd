# Sets up SGLang as an overlay on $ENGINES. Only commands that are run through the script
# $KVSIDECAR_DEV_WITH_SGLANG see it and its dependencies.
SGLANG="$ENGINES/overlays/sglang-$SGLANG_VERSION"
export KVSIDECAR_DEV_WITH_SGLANG="$SGLANG/with-sglang"

install_sglang() {
    say "installing SGLang $SGLANG_VERSION and compiling its page hash (a minute)"
    rm -rf "$SGLANG"
    # Their declared dependencies would pull in a CUDA build of torch, and a second numpy.
    engines_pip --target "$SGLANG" --no-deps --compile-bytecode \
        "sglang==$SGLANG_VERSION" gguf==0.19.0 scipy==1.18.1
    engines_pip --target "$SGLANG" ipython==9.19.1 xxhash==4.1.0 zstandard==0.26.0 easydict==1.15 \
        meteorjson==3.13.0
    cat >"$KVSIDECAR_DEV_WITH_SGLANG" <<SCRIPT
#!/bin/sh
export PATH="$ENGINES/bin:\$PATH" PYTHONPATH="$SGLANG:$KVSIDECAR_DEV_TRITON\${PYTHONPATH:+:\$PYTHONPATH}"
export SGLANG_HOST_IP=127.0.0.1 GLOO_SOCKET_IFNAME=lo TORCHDYNAMO_DISABLE=1 TORCH_EXTENSIONS_DIR="$SGLANG/extensions"
export CXX="$ENGINES/bin/x86_64-conda-linux-gnu-g++" CPATH="$ENGINES/include" LIBRARY_PATH="$ENGINES/lib"
exec "\$@"
SCRIPT
    chmod +x "$KVSIDECAR_DEV_WITH_SGLANG"
    # SGLang compiles this on first use, which would otherwise be in the middle of a test.
    "$KVSIDECAR_DEV_WITH_SGLANG" python -c 'from sglang.srt.mem_cache.utils import get_hash_str; get_hash_str([1])'
}

set_up_sglang() {
    once "$SGLANG/.done" install_sglang
}
