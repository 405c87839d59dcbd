# Sets up what the tiers' tests and benchmarks need beyond $ENGINES, which must be there already.
# 4.18 holds up writes for 15 s after each start.
SEAWEEDFS_VERSION=4.09
SEAWEEDFS="$CACHE/stores/seaweedfs-$SEAWEEDFS_VERSION"
DEBIAN_SERVERS="$CACHE/stores/debian"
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

# They are unpacked and not installed, which would start them as services.
install_debian_servers() (
    say "unpacking Debian's Redis and twemproxy"
    need apt-get "Redis and twemproxy are taken from Debian's packages"
    rm -rf "$DEBIAN_SERVERS"
    mkdir -p "$DEBIAN_SERVERS/bin"
    cd "$DEBIAN_SERVERS"
    local download=(apt-get -qq -o "APT::Sandbox::User=$(id -un)" download)
    download+=(redis-server redis-tools nutcracker libatomic1 libjemalloc2 liblzf1 libyaml-0-2)
    "${download[@]}" || { apt-get -qq update && "${download[@]}"; }
    for package in *.deb; do
        dpkg-deb --extract "$package" .
    done
    # The plain name redis-server is taken by Valkey's package.
    for program in usr/bin/redis-server usr/sbin/nutcracker; do
        printf '#!/bin/sh\nLD_LIBRARY_PATH="%s" exec "%s" "$@"\n' "$(echo "$PWD"/usr/lib/*-linux-gnu)" "$PWD/$program" \
            >"bin/debian-${program##*/}"
    done
    chmod +x bin/*
)

set_up_stores() {
    need micromamba "see https://mamba.readthedocs.io/en/latest/installation/micromamba-installation.html"
    once "$SEAWEEDFS/.done" install_seaweedfs
    once "$KVSIDECAR_DEV_HIREDIS/.done" install_hiredis
    once "$DEBIAN_SERVERS/.done" install_debian_servers
    export PATH="$PATH:$SEAWEEDFS/bin:$DEBIAN_SERVERS/bin"
}
