# Sets up a CPU build of vLLM in $ENGINES, an environment that the other engines and servers are added to.
ENGINES="$CACHE/engines/vllm-$VLLM_VERSION-lmcache-$LMCACHE_VERSION"

engines_pip() { "$ENGINES/bin/uv" pip install --quiet --native-tls --python "$ENGINES/bin/python" "$@"; }

create_engines_env() {
    say "installing Python, PyTorch, a compiler and Valkey from conda-forge (3 GB)"
    rm -rf "$ENGINES"
    # vLLM pins a later torch, which does not solve on conda-forge and which its CPU backend does not need.
    micromamba create --yes --quiet --prefix "$ENGINES" --override-channels --channel conda-forge \
        python=3.12 'pytorch=2.13.0=cpu_mkl*' torchvision libnuma ninja gxx_linux-64=14 valkey-server uv
}

install_vllm() {
    say "installing vLLM $VLLM_VERSION and compiling its CPU kernels (several minutes)"
    local work
    work="$(mktemp -d)"
    "$ENGINES/bin/python" "$SETUP/vllm_cpu.py" unpack "$VLLM_VERSION" "$work"
    # compressed-tensors would pull in a CUDA build of torch, and triton is installed apart.
    grep -v '^compressed-tensors' "$work/requirements/common.txt" >"$work/wanted.txt"
    grep '^compressed-tensors' "$work/requirements/common.txt" >"$work/alone.txt"
    echo 'triton; sys_platform == "none"' >"$work/overrides.txt"
    engines_pip --override "$work/overrides.txt" --requirement "$work/wanted.txt" numba==0.65.0
    engines_pip --no-deps --requirement "$work/alone.txt" "vllm==$VLLM_VERSION" loguru
    "$ENGINES/bin/python" "$SETUP/vllm_cpu.py" compile "$work"
    rm -rf "$work"
    # vLLM itself would hide a failure to load them.
    "$ENGINES/bin/python" -c 'import torch, vllm._C'
}

install_test_tools() {
    engines_pip pytest pytest-timeout pytest-xdist valkey 'runai-model-streamer[s3]==0.18.0' boto3
    # Their declared dependencies would pull in a CUDA build of torch, and hiredis, which is kept apart.
    engines_pip --no-deps tensorizer==2.12.1 libnacl peft accelerate
}

set_up_engines() {
    need micromamba "see https://mamba.readthedocs.io/en/latest/installation/micromamba-installation.html"
    mkdir -p "$CACHE/engines"
    {
        flock 9
        once "$ENGINES/.env.done" create_engines_env
        once "$ENGINES/.vllm.done" install_vllm "$SETUP/vllm_cpu.py"
        once "$ENGINES/.tools.done" install_test_tools
    } 9>"$ENGINES.lock"
}

# Makes vLLM load rigs/vllm_plugin.py wherever $VLLM_PLUGIN is on the Python path.
set_up_vllm_plugin() {
    VLLM_PLUGIN="$CACHE/vllm-plugin"
    local info="$VLLM_PLUGIN/kvsidecar_rigs-0.dist-info"
    [[ -f "$info/entry_points.txt" ]] && return
    mkdir -p "$info"
    printf 'Metadata-Version: 2.1\nName: kvsidecar-rigs\nVersion: 0\n' >"$info/METADATA"
    printf '[vllm.general_plugins]\nkvsidecar_rigs = rigs.vllm_plugin:register\n' >"$info/entry_points.txt"
}
