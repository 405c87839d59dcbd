# Adds Mooncake Store to $ENGINES. The release before this one links to CUDA, despite its name.
MOONCAKE_VERSION=0.3.13.post1

install_mooncake() {
    say "installing Mooncake $MOONCAKE_VERSION"
    engines_pip --no-deps "mooncake-transfer-engine-non-cuda==$MOONCAKE_VERSION"
}

install_mooncake_libraries() {
    say "installing the system libraries that Mooncake links to"
    need apt-get "Mooncake needs libibverbs, libcurl and libnuma: install them with your package manager"
    apt-get update -qq
    DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends libibverbs1 libcurl4 libnuma1
}

set_up_mooncake() {
    once "$ENGINES/.mooncake-$MOONCAKE_VERSION.done" install_mooncake
    # They are outside the cache, so no stamp can vouch for them.
    [[ "$(ldd "$ENGINES"/lib/python3.12/site-packages/mooncake/mooncake_master)" != *"not found"* ]] ||
        install_mooncake_libraries >&2
}
