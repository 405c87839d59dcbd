# Sets up in $KVSIDECAR_DEV_EMULATION what the tests of other machines need: QEMU, a Linux guest with a kubelet, an
# arm64 Python, and a Rust that can build for it.
export KVSIDECAR_DEV_EMULATION="$CACHE/emulation"

install_qemu() {
    say "unpacking QEMU from Debian (100 MB)"
    unpack_debian "$KVSIDECAR_DEV_EMULATION/qemu" amd64 qemu-system-x86 qemu-user busybox-static
}

install_guest() {
    say "unpacking a kernel, containerd and Valkey from Debian, and a kubelet from conda-forge (400 MB)"
    local guest="$KVSIDECAR_DEV_EMULATION/guest"
    unpack_debian "$guest" amd64 linux-image-amd64 bash busybox-static containerd containernetworking-plugins \
        coreutils dash iproute2 kmod mount ndctl python3 runc util-linux
    unpack_debian "$KVSIDECAR_DEV_EMULATION/stock" amd64 python3 valkey-server
    rm -rf "$KVSIDECAR_DEV_EMULATION/node"
    micromamba create --yes --quiet --prefix "$KVSIDECAR_DEV_EMULATION/node" --override-channels \
        --channel conda-forge kubernetes-node=1.34
    mv "$KVSIDECAR_DEV_EMULATION/node/bin/kubelet" "$guest/usr/bin"
    chroot "$guest" /usr/sbin/depmod "$(basename "$guest"/usr/lib/modules/*)"
}

install_pythons() {
    say "installing Python 3.10, a Python for arm64, and Rust for both machines (600 MB)"
    unpack_debian "$KVSIDECAR_DEV_EMULATION/arm64" arm64 python3-{msgspec,numpy,pytest,pytest-timeout,zmq}
    rm -rf "$KVSIDECAR_DEV_EMULATION/tools"
    micromamba create --yes --quiet --prefix "$KVSIDECAR_DEV_EMULATION/tools" --override-channels \
        --channel conda-forge python=3.10 pip rust=1.94 rust-std-aarch64-unknown-linux-gnu=1.94
    "$KVSIDECAR_DEV_EMULATION/tools/bin/pip" install --quiet auditwheel msgspec numpy pytest pytest-timeout pyzmq
}

set_up_emulation() {
    mkdir -p "$KVSIDECAR_DEV_EMULATION"
    once "$KVSIDECAR_DEV_EMULATION/.qemu.done" install_qemu
    once "$KVSIDECAR_DEV_EMULATION/.guest.done" install_guest
    once "$KVSIDECAR_DEV_EMULATION/.pythons.done" install_pythons
}
