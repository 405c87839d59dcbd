"""examples/kubernetes, against a real API server that enforces the `restricted` Pod Security level."""

import json
import os
import re
import shutil
import subprocess
import urllib.request
import uuid

import pytest

from deploy.api_server import cluster
from deploy.manifests import EXAMPLES, command_of, pods, port_of, render
from rigs.harness import BINARY, MODEL, eventually, free_port, running

OVERLAYS = sorted(path.name for path in (EXAMPLES / "overlays").iterdir())


@pytest.fixture(scope="module")
def kubectl(tmp_path_factory):
    with cluster(tmp_path_factory.mktemp("cluster")) as kubectl:
        yield kubectl


@pytest.fixture
def create(kubectl):
    """The arguments that create objects in a new, restricted namespace."""
    name, labels = uuid.uuid4().hex, {"pod-security.kubernetes.io/enforce": "restricted"}
    objects = [
        {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name, "labels": labels}},
        {"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": "default", "namespace": name}},
    ]
    kubectl("create", "--filename=-", objects=objects)
    return "create", "--namespace", name, "--validate=strict", "--filename=-"


@pytest.mark.parametrize("overlay", OVERLAYS)
def test_every_object_and_pod_is_admitted(kubectl, create, overlay):
    objects = render(EXAMPLES / "overlays" / overlay)
    made = pods(objects)
    assert "pod/engine created" in kubectl(*create, objects=[*objects, *made.values()])
    for service in (item for item in objects if item["kind"] == "Service"):
        pod = made[service["metadata"]["name"]]
        assert service["spec"]["selector"].items() <= pod["metadata"]["labels"].items()
        assert all(port_of(pod, port["targetPort"]) == port["port"] for port in service["spec"]["ports"])

    (sidecar,), (engine,) = made["engine"]["spec"]["initContainers"], made["engine"]["spec"]["containers"]
    assert sidecar["restartPolicy"] == "Always" and "readinessProbe" not in sidecar
    assert sidecar["volumeMounts"][0] in engine["volumeMounts"]


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"securityContext": {"allowPrivilegeEscalation": False}}, 'violates PodSecurity "restricted'),
        ({"startUpProbe": {}}, "unknown field"),
    ],
)
def test_the_server_refuses_a_sidecar_with_capabilities_or_a_misspelt_field(
    kubectl, create, change, complaint
):
    pod = pods(render(EXAMPLES / "overlays/vllm"))["engine"]
    pod["spec"]["initContainers"][0] |= change
    assert complaint in kubectl.attempt(*create, objects=[pod]).stderr


@pytest.mark.parametrize("overlay", OVERLAYS)
def test_the_sidecar_takes_its_settings_and_answers_its_probe_and_monitor(overlay, make_sidecar, tmp_path):
    shutil.copytree(EXAMPLES, tmp_path / "examples")
    monitored = {
        "resources": [f"examples/overlays/{overlay}"],
        "components": ["examples/components/pod-monitor"],
    }
    (tmp_path / "kustomization.yaml").write_text(json.dumps(monitored))
    objects = render(tmp_path)
    pod = pods(objects)["engine"]
    (container,) = pod["spec"]["initContainers"]
    (monitor,) = [item["spec"] for item in objects if item["kind"] == "PodMonitor"]
    assert monitor["selector"]["matchLabels"].items() <= pod["metadata"]["labels"].items()
    routes = [container["startupProbe"]["httpGet"], *monitor["podMetricsEndpoints"]]
    arguments, variables = command_of(container)
    assert {f"0.0.0.0:{port_of(pod, route['port'])}" for route in routes} == {variables["KVSIDECAR_HTTP"]}

    # The sidecar ignores a variable that it does not know.
    usage = subprocess.check_output([BINARY, *arguments, "--help"], text=True)
    assert set(variables) <= set(re.findall(r"KVSIDECAR_\w+", usage))
    assert int(container["resources"]["limits"]["memory"][:-2]) > int(variables["KVSIDECAR_SIZE"][:-2])
    for service in (item for item in objects if item["kind"] == "Service"):
        address = f"//{service['metadata']['name']}:{service['spec']['ports'][0]['port']}"
        variables = {
            name: value.replace(address, f"//127.0.0.1:{free_port()}") for name, value in variables.items()
        }
    assert re.match(r"$|\w+://127.0.0.1:", variables.get("KVSIDECAR_TIER", "")), "it names no Service"

    sidecar, address = make_sidecar(), f"127.0.0.1:{free_port()}"
    variables |= {
        "KVSIDECAR_SIZE": variables["KVSIDECAR_SIZE"].replace("Gi", "Mi"),
        "KVSIDECAR_HTTP": address,
    }
    variables |= {"KVSIDECAR_SOCKET": sidecar.socket, "KVSIDECAR_POOL": str(sidecar.pool)}
    with running([BINARY, *arguments], tmp_path / "log", **variables) as process:
        eventually(lambda: process.poll() is not None or sidecar.is_listening(), 60)
        assert process.poll() is None, (tmp_path / "log").read_text()
        assert len(sidecar.stats()["tiers"]) == ("KVSIDECAR_TIER" in variables)
        for route in routes:
            assert urllib.request.urlopen(f"http://{address}{route['path']}").status == 200


def test_llm_d_finds_the_pod_and_its_topic_names_the_pod_and_the_model():
    pod = pods(render(EXAMPLES / "overlays/vllm-llm-d"))["engine"]
    arguments, _ = command_of(pod["spec"]["containers"][0], pod_ip="10.0.0.7")
    events = json.loads(arguments[-1].removeprefix("--kv-events-config="))
    assert events["topic"] == f"kv@10.0.0.7:{port_of(pod, 'http')}@{MODEL}"
    assert events["endpoint"] == f"tcp://*:{port_of(pod, 'kv-events')}"
    assert pod["metadata"]["labels"]["llm-d.ai/inference-serving"] == "true"


def test_a_sidecar_for_the_node_is_admitted_and_lies_where_its_engines_look(kubectl, create):
    kubectl("label", "namespace", create[2], "--overwrite", "pod-security.kubernetes.io/enforce=privileged")
    objects = render(EXAMPLES / "per-node")
    made = pods(objects)
    assert "pod/kvsidecar created" in kubectl(*create, objects=[*objects, *made.values()])
    sidecar, engine = made["kvsidecar"]["spec"], made["engine"]["spec"]
    assert not engine.get("initContainers") and sidecar["volumes"][0] in engine["volumes"]
    assert sidecar["containers"][0]["volumeMounts"][0] in engine["containers"][0]["volumeMounts"]
    assert sidecar["securityContext"]["runAsGroup"] == engine["securityContext"]["runAsGroup"]
    assert len({command_of(pod["containers"][0])[1]["KVSIDECAR_SOCKET"] for pod in (sidecar, engine)}) == 1


PARSERS = {
    "vllm": """
from vllm.entrypoints.cli.serve import ServeSubcommand
from vllm.utils.argparse_utils import FlexibleArgumentParser
parser = FlexibleArgumentParser()
ServeSubcommand().subparser_init(parser.add_subparsers())
options = parser.parse_args(sys.argv[2:])
config = options.kv_transfer_config
model, module, name = options.model_tag, config.kv_connector_module_path, config.kv_connector
""",
    "sglang": """
from sglang.srt.server_args import ServerArgs
assert importlib.util.find_spec(sys.argv[3])
parser = argparse.ArgumentParser()
ServerArgs.add_cli_args(parser)
options = parser.parse_args(sys.argv[4:])
config = options.unified_cache_external_linker_config
model, module, name = options.model_path, config["linker_module_path"], config["linker"]
""",
}


@pytest.mark.slow
@pytest.mark.parametrize("engine", PARSERS)
def test_the_engine_parses_its_arguments_and_finds_the_connector(engine):
    pod = pods(render(EXAMPLES / "overlays" / engine))["engine"]
    arguments, _ = command_of(pod["spec"]["containers"][0])
    script = f"import argparse, importlib.util, sys\n{PARSERS[engine]}"
    script += "getattr(importlib.import_module(module), name)\nprint(model, options.port)"
    prefix = [os.environ["KVSIDECAR_DEV_WITH_SGLANG"]] if engine == "sglang" else []
    output = subprocess.check_output([*prefix, "python", "-c", script, *arguments], text=True)
    assert output.splitlines()[-1] == f"{MODEL} {port_of(pod, 'http')}"
