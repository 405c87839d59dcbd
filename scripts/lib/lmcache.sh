# Adds LMCache to $ENGINES.
LMCACHE_VERSION=0.5.6

install_lmcache() {
    say "installing LMCache $LMCACHE_VERSION"
    # Its own requirements would pull in CUDA libraries.
    engines_pip --no-deps "lmcache==$LMCACHE_VERSION"
    engines_pip aiofile aiofiles sortedcontainers nvtx redis opentelemetry-exporter-prometheus
}

set_up_lmcache() {
    once "$ENGINES/.lmcache-$LMCACHE_VERSION.done" install_lmcache
}
