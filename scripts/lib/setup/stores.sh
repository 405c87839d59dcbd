# Sets up what the tiers' tests and benchmarks need beyond $ENGINES, which must be there already.
# 4.18 holds up writes for 15 s after each start.
SEAWEEDFS_VERSION=4.09
SEAWEEDFS="$CACHE/stores/seaweedfs-$SEAWEEDFS_VERSION"
# Kept apart, so that only the benchmark's redis-py finds it.
export KVSIDECAR_DEV_HIREDIS="$CACHE/stores/hiredis"

install_seaweedfs() {
    say "installing SeaweedFS $SEAWEEDFS_VERSION, an S3 server, from conda-forge (200 MB)"
    rm -rf "$SEAWEEDFS"
    micromamba create --yes --quiet --prefix "$SEAWEEDFS" --override-channels --channel conda-forge \
        "seaweedfs=$SEAWEEDFS_VERSION"
}

install_hiredis() {
    engines_pip --target "$KVSIDECAR_DEV_HIREDIS" hiredis
}

set_up_stores() {
    need micromamba "see https://mamba.readthedocs.io/en/latest/installation/micromamba-installation.html"
    once "$SEAWEEDFS/.done" install_seaweedfs
    once "$KVSIDECAR_DEV_HIREDIS/.done" install_hiredis
    export PATH="$PATH:$SEAWEEDFS/bin"
}
