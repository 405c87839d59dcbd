# Unpacks Debian's Prometheus and promtool into $PROMETHEUS, and installs nothing. conda-forge's has no promtool.
PROMETHEUS="$CACHE/prometheus"

unpack_prometheus() {
    say "unpacking Prometheus and promtool from Debian"
    need apt-get "the tests of the metrics take Prometheus from Debian or Ubuntu"
    local work packages=(prometheus)
    work="$(mktemp -d)"
    chmod a+rx "$work"
    mkdir -p "$work/lists/partial" "$work/cache"
    # Package lists of our own, as the machine's may be missing or stale.
    local own=(-o "Dir::State::Lists=$work/lists" -o "Dir::Cache=$work/cache" -o "APT::Sandbox::User=$(id -un)")
    apt-get "${own[@]}" -qq update
    # Later releases have split promtool off.
    apt-cache "${own[@]}" show promtool 2>/dev/null | grep '^Filename:' >/dev/null && packages+=(promtool)
    (cd "$work" && apt-get "${own[@]}" -qq download "${packages[@]}")
    for package in "$work"/*.deb; do dpkg-deb --extract "$package" "$work/root"; done
    install -D --target-directory "$PROMETHEUS/bin" "$work"/root/usr/bin/{prometheus,promtool}
    rm -rf "$work"
}

set_up_promtool() {
    once "$PROMETHEUS/.done" unpack_prometheus
    export PATH="$PROMETHEUS/bin:$PATH"
}
