# Shared by the scripts: where things live, and how a slow set-up step runs only once.
set -euo pipefail

ROOT="$(cd "$(dirname "${BASH_SOURCE[0]}")/../../.." && pwd)"
SETUP="$ROOT/scripts/lib/setup"
CACHE="${KVSIDECAR_DEV_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/kvsidecar}"
TARGET="${CARGO_TARGET_DIR:-$ROOT/target}"
CARGO_FLAGS=(--quiet)
mkdir -p "$CACHE"
export KVSIDECAR_DEV_BINARY="$TARGET/release/kvsidecar"

export VLLM_NO_USAGE_STATS=1 DO_NOT_TRACK=1 LMCACHE_TRACK_USAGE=false HF_HUB_DISABLE_TELEMETRY=1
# The engines start several times sooner from compiled modules, which are kept out of the checkout.
unset PYTHONDONTWRITEBYTECODE
export PYTHONPYCACHEPREFIX="${PYTHONPYCACHEPREFIX:-$CACHE/pycache}"

say() { printf '==> %s\n' "$*" >&2; }

need() {
    command -v "$1" >/dev/null || { echo "error: $1 is not installed: $2" >&2; exit 1; }
}

# once STAMP FUNCTION [FILE...]: runs FUNCTION unless it has succeeded with the same text and the same FILEs.
once() {
    local stamp="$1" step="$2" want
    shift 2
    want="$({ declare -f "$step"; cat /dev/null "$@"; } | sha256sum)"
    [[ -f "$stamp" && "$(<"$stamp")" == "$want" ]] && return
    "$step" >&2
    echo "$want" >"$stamp"
}

build_sidecar() {
    need cargo "install Rust from https://rustup.rs"
    need c++ "libzmq is built from source, which takes a C++ compiler"
    (cd "$ROOT" && cargo build --release --locked "${CARGO_FLAGS[@]}")
}

# Puts the shim's Rust core into the source tree, and the source tree on the Python path.
build_shim_in_place() {
    local core="$ROOT/shim-python/kvsidecar/_core.abi3.so"
    (cd "$ROOT" && PYO3_BUILD_EXTENSION_MODULE=1 cargo build --release --locked "${CARGO_FLAGS[@]}" --package kvsidecar-shim)
    # Replaced, never overwritten: a running process may have it mapped.
    cmp --silent "$TARGET/release/lib_core.so" "$core" || install "$TARGET/release/lib_core.so" "$core"
    export PYTHONPATH="$ROOT/shim-python:$ROOT/scripts/lib${PYTHONPATH:+:$PYTHONPATH}"
}

# set_up_venv NAME: makes $VENV, with the packages in $SETUP/requirements-NAME.txt.
set_up_venv() {
    VENV="$CACHE/$1"
    REQUIREMENTS="$SETUP/requirements-$1.txt"
    need python3 "these scripts need Python 3.11 or later"
    once "$VENV/.done" create_venv "$REQUIREMENTS"
}

create_venv() {
    say "installing Python packages into $VENV"
    python3 -m venv --clear "$VENV"
    "$VENV/bin/pip" install --quiet --requirement "$REQUIREMENTS"
}
