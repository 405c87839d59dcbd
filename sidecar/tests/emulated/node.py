"""A cluster whose one node is the guest, with containerd and a kubelet.

Its pods have only IPv6 addresses. The node claims one GPU, which the scheduler gives to one pod at a time.
"""

import contextlib
import json
import subprocess
import time
import uuid

from deploy.api_server import TOOLS, cluster
from emulated.guest import HOST, boot
from rigs.harness import eventually, running

CONTAINERD = """version = 2
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{pause}"
[plugins."io.containerd.grpc.v1.cri".cni]
bin_dir = "/usr/lib/cni"
"""
NETWORK = {
    "cniVersion": "1.0.0",
    "name": "pods",
    "plugins": [
        {
            "type": "bridge",
            "isGateway": True,
            "ipam": {"type": "host-local", "ranges": [[{"subnet": "fd00:1::/64"}]]},
        }
    ],
}
KUBELET = {
    "apiVersion": "kubelet.config.k8s.io/v1beta1",
    "kind": "KubeletConfiguration",
    "cgroupDriver": "cgroupfs",
    "makeIPTablesUtilChains": False,
    "resolvConf": "",
    "runtimeRequestTimeout": "10m",
    "syncFrequency": "10s",
}


def wait_for(condition, seconds=600):
    """Asks seldom, since the guest needs both cores."""
    return eventually(lambda: condition() or time.sleep(2), seconds)


class Node:
    def __init__(self, guest, kubectl, kubeconfig):
        self.guest, self.kubectl, self._kubeconfig = guest, kubectl, kubeconfig

    def helm(self, *arguments, values):
        command = [TOOLS / "helm", f"--kubeconfig={self._kubeconfig}", *arguments, "--values=-"]
        subprocess.run(command, input=json.dumps(values), text=True, check=True)

    def ready_pod(self, namespace, name, other_than=None):
        """Waits for it. `name` is its label."""

        def find():
            flags = ["--namespace", namespace, f"--selector=app.kubernetes.io/name={name}", "--output=json"]
            for pod in json.loads(self.kubectl("get", "pods", *flags))["items"]:
                conditions = {one["type"]: one["status"] for one in pod["status"].get("conditions", [])}
                if conditions.get("Ready") == "True" and pod["metadata"]["uid"] != (other_than or {}).get(
                    "uid"
                ):
                    return pod

        return wait_for(find)

    def claim(self, namespace):
        """A new local volume that belongs to root: its source for a pod, and its folder in the guest."""
        name = uuid.uuid4().hex
        self.guest(f"mkdir -p /disks/{name}")
        here = {
            "matchExpressions": [{"key": "kubernetes.io/hostname", "operator": "In", "values": ["guest"]}]
        }
        volume = {"local": {"path": f"/disks/{name}"}, "capacity": {"storage": "1Gi"}}
        volume["nodeAffinity"] = {"required": {"nodeSelectorTerms": [here]}}
        claim = {"volumeName": name, "resources": {"requests": {"storage": "1Gi"}}}
        for kind, spec in [("PersistentVolume", volume), ("PersistentVolumeClaim", claim)]:
            item = {"apiVersion": "v1", "kind": kind, "metadata": {"name": name}}
            item["spec"] = spec | {"accessModes": ["ReadWriteOnce"]}
            self.kubectl("create", "--namespace", namespace, "--filename=-", objects=[item])
        return {"persistentVolumeClaim": {"claimName": name}}, f"/disks/{name}"

    def report(self):
        logs = self.guest.attempt("tail -n 20 /var/log/*.log /var/log/pods/*/*/*.log")[1]
        return self.kubectl("get", "pods,events", "--all-namespaces") + logs


@contextlib.contextmanager
def node(directory, archive, pause):
    """`archive` has every image that the node will know, `pause` among them."""
    with contextlib.ExitStack() as stack:
        kubectl = stack.enter_context(cluster(directory))
        (kubeconfig := directory / "kubeconfig").write_text(kubectl.kubeconfig())
        for program in ("kube-controller-manager", "kube-scheduler"):
            flags = [f"--kubeconfig={kubeconfig}", "--leader-elect=false", "--secure-port=0"]
            flags += ["--node-monitor-grace-period=10m"] if "controller" in program else []
            stack.enter_context(running([TOOLS / program, *flags], directory / f"{program}.log"))

        (directory / "guest").mkdir()
        guest = stack.enter_context(boot(directory / "guest", {"/images.tar": archive}, kubectl.port))
        guest.write("/etc/containerd/config.toml", CONTAINERD.format(pause=pause))
        guest.write("/etc/cni/net.d/pods.conflist", json.dumps(NETWORK))
        guest.write("/etc/kubelet.json", json.dumps(KUBELET))
        guest.write("/etc/kubeconfig", kubectl.kubeconfig(HOST))
        guest("modprobe -a overlay bridge veth; ip address add fd00::1/128 dev lo; touch /etc/hosts")
        guest.start("containerd", "/var/log/containerd.log")
        wait_for(lambda: guest.attempt("test -S /run/containerd/containerd.sock")[0] == 0)
        guest("ctr --namespace k8s.io images import /images.tar")
        guest.start(
            "kubelet --config /etc/kubelet.json --kubeconfig /etc/kubeconfig --node-ip fd00::1",
            "/var/log/kubelet.log",
        )
        made = Node(guest, kubectl, kubeconfig)
        try:
            wait_for(lambda: " Ready" in kubectl.attempt("get", "nodes").stdout)
            gpu = json.dumps({"status": {"capacity": {"nvidia.com/gpu": "1"}}})
            kubectl("patch", "node", "guest", "--subresource=status", "--patch", gpu)
            yield made
        finally:
            print(made.report())
