# The programs that the tests of the examples need. They stay off the PATH, where they would hide the user's own.
export KVSIDECAR_DEV_DEPLOY_TOOLS="$CACHE/deploy"

install_deploy_tools() {
    say "installing Docker Compose, Helm, kubectl, Kubernetes' control plane and etcd from conda-forge"
    rm -rf "$KVSIDECAR_DEV_DEPLOY_TOOLS"
    micromamba create --yes --quiet --prefix "$KVSIDECAR_DEV_DEPLOY_TOOLS" --override-channels \
        --channel conda-forge docker-compose=5 kubernetes-helm=4 kubernetes-server=1.34 kubernetes-client=1.34 etcd
}

set_up_deploy_tools() {
    once "$KVSIDECAR_DEV_DEPLOY_TOOLS/.done" install_deploy_tools
}
