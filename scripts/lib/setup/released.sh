# Builds each released commit in $KVSIDECAR_DEV_RELEASED-COMMIT, for the tests of what later releases promise to keep.
export KVSIDECAR_DEV_RELEASED="$CACHE/released" KVSIDECAR_DEV_RELEASED_COMMITS="b9e24e4 182a66b"

# Builds $commit in $tree.
build_released() {
    say "building the released commit $commit"
    rm -rf "$tree"
    mkdir -p "$tree/target"
    git -C "$ROOT" archive "$commit" | tar --extract --touch --directory "$tree"
    # A copy of today's build has the dependencies compiled already. Our own crates are newer than it.
    cp --archive "$TARGET/release" "$tree/target"
    (
        cd "$tree"
        export CARGO_TARGET_DIR="$tree/target"
        local quickly=(--release --locked --quiet)
        for crate in kvsidecar kvsidecar-protocol; do
            quickly+=(--config "profile.release.package.$crate.opt-level=0")
        done
        cargo build "${quickly[@]}"
        PYO3_BUILD_EXTENSION_MODULE=1 cargo build "${quickly[@]}" --package kvsidecar-shim
        cp target/release/kvsidecar .
        cp target/release/lib_core.so shim-python/kvsidecar/_core.abi3.so
        rm -rf target
    )
}

# Call it after today's sidecar and shim have been built.
set_up_released() {
    local commit tree
    for commit in $KVSIDECAR_DEV_RELEASED_COMMITS; do
        tree="$KVSIDECAR_DEV_RELEASED-$commit"
        once "$tree/.done" build_released
    done
}
