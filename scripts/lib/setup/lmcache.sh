# Adds LMCache to $ENGINES.

install_lmcache() {
    say "installing LMCache $LMCACHE_VERSION"
    # Its own requirements would pull in CUDA libraries.
    engines_pip --no-deps "lmcache==$LMCACHE_VERSION"
    engines_pip aiofile aiofiles sortedcontainers nvtx redis opentelemetry-exporter-prometheus
}

set_up_lmcache() {
    once "$ENGINES/.lmcache.done" install_lmcache
}
