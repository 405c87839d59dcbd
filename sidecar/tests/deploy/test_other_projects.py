"""Our files for other projects, against those projects' own schemas and charts.

No package has those. KVSIDECAR_DEV_PROJECTS names a folder with checkouts of `lws`, `kserve`,
`production-stack` and `prometheus-operator`.
"""

import json
import os
import shutil
from pathlib import Path

import pytest
import yaml

from deploy.api_server import cluster
from deploy.manifests import EXAMPLES, only, pod_from, pods, read, render, sidecar_of
from rigs.harness import eventually

PROJECTS = os.environ.get("KVSIDECAR_DEV_PROJECTS")
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not PROJECTS, reason="KVSIDECAR_DEV_PROJECTS is not set")]

SCHEMAS = [
    "lws/config/crd/bases/leaderworkerset.x-k8s.io_leaderworkersets.yaml",
    "kserve/config/crd/full/serving.kserve.io_inferenceservices.yaml",
    "prometheus-operator/example/prometheus-operator-crd/monitoring.coreos.com_podmonitors.yaml",
    "prometheus-operator/example/prometheus-operator-crd/monitoring.coreos.com_prometheusrules.yaml",
]
CREATE = "create", "--validate=strict", "--filename=-"


def theirs(path):
    return next(yaml.safe_load_all(Path(PROJECTS, path).read_text()))


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with cluster(tmp_path_factory.mktemp("cluster")) as kubectl:
        for schema in SCHEMAS:
            # The server warns of formats in them that it does not know.
            kubectl("create", "--warnings-as-errors=false", "--filename", Path(PROJECTS, schema))
        eventually(
            lambda: kubectl.attempt("wait", "--for=condition=Established", "crds", "--all").returncode == 0
        )
        yield kubectl


@pytest.fixture
def kubectl(server):
    namespace = server.namespace("privileged")
    return lambda *arguments, **objects: server(*arguments, "--namespace", namespace, **objects)


def connector_of(arguments):
    (config,) = [word for word in arguments if word.startswith("--kv-transfer-config=")]
    return {"kv_connector_extra_config": {}} | json.loads(config.partition("=")[2])


def charts_connector():
    return connector_of(pods(render({}))["engine"]["spec"]["containers"][0]["args"])


def test_the_leader_and_the_workers_of_their_example_get_sidecars(kubectl):
    example = theirs("lws/docs/examples/vllm/GPU/lws.yaml")
    kubectl(*CREATE, objects=[example])
    apply = "apply", "--server-side", "--force-conflicts", "--field-manager=kvsidecar", "--validate=strict"
    patched = json.loads(kubectl(*apply, "--filename", EXAMPLES / "leader-worker-set.yaml", "--output=json"))
    for role in ("leader", "worker"):
        before, after = (one["spec"]["leaderWorkerTemplate"][f"{role}Template"] for one in (example, patched))
        kubectl(*CREATE, objects=[pod_from(after, role)])
        (old,), (engine,) = before["spec"]["containers"], after["spec"]["containers"]
        assert engine["command"] == old["command"]
        assert engine["env"] == [*old["env"], {"name": "PYTHONPATH", "value": "/opt/kvsidecar"}]
        assert sidecar_of(after)["volumeMounts"][0] in engine["volumeMounts"]


def test_an_inference_service_takes_the_patch_and_its_runtime_has_the_volume(kubectl):
    model = {"modelFormat": {"name": "vLLM"}, "storageUri": "hf://org/model"}
    service = {"apiVersion": "serving.kserve.io/v1beta1", "kind": "InferenceService"}
    kubectl(
        *CREATE, objects=[service | {"metadata": {"name": "llm"}, "spec": {"predictor": {"model": model}}}]
    )
    # An unknown field is a warning, which fails the command.
    patch = "patch", "inferenceservice", "llm", "--type=merge", "--patch-file", EXAMPLES / "kserve.yaml"
    predictor = json.loads(kubectl(*patch, "--output=json"))["spec"]["predictor"]
    assert model.items() <= predictor["model"].items() and "PYTHONPATH" not in json.dumps(predictor)
    assert connector_of(predictor["model"]["args"]) == charts_connector()

    runtime = theirs("kserve/config/runtimes/kserve-vllmserver.yaml")["spec"]
    spec = {name: runtime[name] for name in ("containers", "volumes")}
    spec |= {name: predictor[name] for name in ("initContainers", "securityContext")}
    kubectl(*CREATE, objects=[pod := pod_from({"spec": spec}, "llm")])
    assert sidecar_of(pod)["volumeMounts"][0] in spec["containers"][0]["volumeMounts"]


def test_the_production_stacks_engine_finds_the_sidecar_of_its_node(kubectl, tmp_path):
    chart = shutil.copytree(Path(PROJECTS, "production-stack/helm"), tmp_path / "chart")
    # Its dependencies are for monitoring, which is off by default.
    (chart / "Chart.yaml").write_text(
        json.dumps(theirs("production-stack/helm/Chart.yaml") | {"dependencies": []})
    )
    objects = render(read("production-stack-values.yaml")[0], chart)
    for item in objects:
        item["metadata"].pop("namespace", None)
    pod = pods(objects)["engine-llm-deployment-vllm"]
    runtime = {"apiVersion": "node.k8s.io/v1", "kind": "RuntimeClass", "handler": "nvidia"}
    kubectl(*CREATE, objects=[runtime | {"metadata": {"name": "nvidia"}}])
    kubectl(*CREATE, objects=[*objects, pod])

    (shim,), (engine,) = pod["spec"]["initContainers"], pod["spec"]["containers"]
    assert connector_of(engine["command"]) == charts_connector()
    variables = {variable["name"]: variable.get("value") for variable in engine["env"]}
    volumes = {volume.pop("name"): volume for volume in pod["spec"]["volumes"]}
    mounted = {mount["mountPath"]: mount["name"] for mount in engine["volumeMounts"]}
    assert shim["volumeMounts"] == [
        {"name": mounted[variables["PYTHONPATH"]], "mountPath": shim["command"][-1]}
    ]

    node = only(render({"perNode": {"enabled": True}, "engine": {"replicas": 0}}), "DaemonSet")["spec"][
        "template"
    ]
    assert {"name": "KVSIDECAR_SOCKET", "value": variables["KVSIDECAR_SOCKET"]} in sidecar_of(node)["env"]
    folder = mounted[os.path.dirname(variables["KVSIDECAR_SOCKET"])]
    assert volumes[folder]["hostPath"] == node["spec"]["volumes"][0]["hostPath"]
    assert (
        node["spec"]["securityContext"]["runAsGroup"] in pod["spec"]["securityContext"]["supplementalGroups"]
    )


def test_the_prometheus_operators_schemas_take_the_monitor_and_the_rules(kubectl):
    made = kubectl(
        *CREATE, objects=render({"podMonitor": {"enabled": True}, "prometheusRule": {"enabled": True}})
    )
    assert "podmonitor.monitoring.coreos.com/engine" in made
    assert "prometheusrule.monitoring.coreos.com/engine" in made
