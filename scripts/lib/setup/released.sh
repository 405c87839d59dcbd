# Builds the released commit in $KVSIDECAR_DEV_RELEASED, for the tests of what later releases promise to keep.
RELEASED_COMMIT=b9e24e4
export KVSIDECAR_DEV_RELEASED="$CACHE/released-$RELEASED_COMMIT"

build_released() {
    say "building the released commit, $RELEASED_COMMIT"
    local tree="$KVSIDECAR_DEV_RELEASED"
    rm -rf "$tree"
    mkdir -p "$tree/target"
    git -C "$ROOT" archive "$RELEASED_COMMIT" | tar --extract --touch --directory "$tree"
    # A copy of today's build has the dependencies compiled already.
    cp --archive "$TARGET/release" "$tree/target"
    (
        cd "$tree"
        export CARGO_TARGET_DIR="$tree/target"
        cargo clean --release --quiet --package kvsidecar --package kvsidecar-protocol --package kvsidecar-shim
        local quickly=(--release --locked --quiet --config profile.release.package.kvsidecar.opt-level=0)
        cargo build "${quickly[@]}"
        PYO3_BUILD_EXTENSION_MODULE=1 cargo build "${quickly[@]}" --package kvsidecar-shim
        cp target/release/kvsidecar .
        cp target/release/lib_core.so shim-python/kvsidecar/_core.abi3.so
        rm -rf target
    )
}

# Call it after today's sidecar and shim have been built.
set_up_released() {
    once "$KVSIDECAR_DEV_RELEASED/.done" build_released
}
