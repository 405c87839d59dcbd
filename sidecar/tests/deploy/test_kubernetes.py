"""The chart and examples/kubernetes, against a real API server that enforces the `restricted` level."""

import json
import os
import re
import subprocess
import urllib.request
import uuid

import pytest

from deploy.api_server import cluster
from deploy.manifests import CHART, EXAMPLES, command_of, pods, port_of, read, render, sidecar_of, template
from rigs.harness import BINARY, MODEL, eventually, free_port, running

VALUES = {
    "vllm": {},
    "sglang": read("sglang-values.yaml")[0],
    "llm-d": read("llm-d-values.yaml")[0],
    "settings": {
        "size": "1.5GiB",
        "tiers": ["valkey://[::1]:1?password_env=PASSWORD", "valkey://127.0.0.1:1"],
        "secrets": ["stores"],
        "settings": {"max-age": "24h", "quota": ["a=1Mi", "b=2Mi"], "reuse-chunks": 2_000_000, "warm": False},
        "ipv6": True,
        "engine": {"secrets": ["hub"]},
    },
}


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


@pytest.mark.parametrize("name", VALUES)
def test_every_object_and_pod_is_admitted(kubectl, create, name):
    objects = render(VALUES[name]) + read("valkey.yaml") + read("mooncake.yaml")
    made = pods(objects)
    assert "pod/engine created" in kubectl(*create, objects=[*objects, *made.values()])
    for service in (item for item in objects if item["kind"] == "Service"):
        pod = made[service["metadata"]["name"]]
        assert service["spec"]["selector"].items() <= pod["metadata"]["labels"].items()
        assert all(port_of(pod, port["targetPort"]) == port["port"] for port in service["spec"]["ports"])

    sidecar, (engine,) = sidecar_of(made["engine"]), made["engine"]["spec"]["containers"]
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
    pod = pods(render({}))["engine"]
    sidecar_of(pod).update(change)
    assert complaint in kubectl.attempt(*create, objects=[pod]).stderr


def test_the_sidecar_takes_its_settings_and_answers_its_probes_and_monitor(make_sidecar, tmp_path):
    objects = render(VALUES["settings"] | {"size": "64Mi", "podMonitor": {"enabled": True}})
    pod = pods(objects)["engine"]
    container = sidecar_of(pod)
    (monitor,) = [item["spec"] for item in objects if item["kind"] == "PodMonitor"]
    assert monitor["selector"]["matchLabels"].items() <= pod["metadata"]["labels"].items()
    routes = [container[probe]["httpGet"] for probe in ("startupProbe", "livenessProbe")]
    routes += monitor["podMetricsEndpoints"]
    arguments, variables = command_of(container)
    assert {f"[::]:{port_of(pod, route['port'])}" for route in routes} == {variables["KVSIDECAR_HTTP"]}

    # The sidecar ignores a variable that it does not know.
    usage = subprocess.check_output([BINARY, *arguments, "--help"], text=True)
    schema = json.loads((CHART / "values.schema.json").read_text())
    assert set(variables) <= set(re.findall(r"KVSIDECAR_\w+", usage))
    assert set(schema["properties"]["settings"]["propertyNames"]["enum"]) <= set(
        re.findall(r"--([\w-]+)", usage)
    )

    sidecar, port = make_sidecar(), free_port()
    variables |= {"KVSIDECAR_HTTP": f"[::]:{port}", "PASSWORD": "password"}
    variables |= {"KVSIDECAR_SOCKET": sidecar.socket, "KVSIDECAR_POOL": str(sidecar.pool)}
    with running([BINARY, *arguments], tmp_path / "log", **variables) as process:
        eventually(lambda: process.poll() is not None or sidecar.is_listening(), 60)
        assert process.poll() is None, (tmp_path / "log").read_text()
        stats = sidecar.stats()
        assert (len(stats["tiers"]), [tenant["quota_bytes"] >> 20 for tenant in stats["tenants"]]) == (
            2,
            [1, 2],
        )
        for route in routes:
            assert urllib.request.urlopen(f"http://127.0.0.1:{port}{route['path']}").status == 200


@pytest.mark.parametrize(
    ("size", "mebibytes"), [("512Mi", 512), ("1.5 GiB", 1536), ("200Gi", 204_800), ("2Ti", 1 << 21)]
)
def test_one_size_sets_the_pool_the_limit_and_the_volume(size, mebibytes):
    pod = pods(render({"size": size}))["engine"]
    limit = int(sidecar_of(pod)["resources"]["limits"]["memory"].removesuffix("Mi"))
    volume = int(pod["spec"]["volumes"][0]["emptyDir"]["sizeLimit"].removesuffix("Mi"))
    assert command_of(sidecar_of(pod))[1]["KVSIDECAR_SIZE"] == size
    assert mebibytes < limit - 512 < volume - 4096 < 1.01 * mebibytes + 9


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ({"size": 16}, "size"),
        ({"size": "16G"}, "size"),
        ({"engine": {"kind": None}}, "kind"),
        ({"teirs": []}, "teirs"),
        ({"tiers": ["valkey:6379"]}, "tiers"),
        ({"settings": {"size": "1Ti"}}, "size"),
        ({"engine": {"kind": "sglang"}}, "engine.image"),
    ],
)
def test_a_bad_value_is_refused_by_name(values, cause):
    result = template(values)
    assert result.returncode and cause in result.stderr


def test_the_patch_adds_the_sidecar_to_a_deployment_and_keeps_it_restricted(kubectl, create):
    deployment = read("valkey.yaml")[0]
    spec = deployment["spec"]["template"]["spec"]
    spec["volumes"] = [{"name": "shm", "emptyDir": {"medium": "Memory"}}]
    spec["containers"][0] |= {"name": "vllm", "volumeMounts": [{"name": "shm", "mountPath": "/dev/shm"}]}
    kubectl(*create, objects=[deployment])
    patch = ["patch", "deployment", "valkey", "--patch-file", EXAMPLES / "add-sidecar.yaml"]
    pod = pods([json.loads(kubectl(*patch, "--namespace", create[2], "--output=json"))])["valkey"]
    assert "pod/valkey created" in kubectl(*create, objects=[pod])
    (engine,) = pod["spec"]["containers"]
    assert engine["command"] == ["valkey-server"] and len(engine["volumeMounts"]) == 2
    assert sidecar_of(pod)["volumeMounts"][0] in engine["volumeMounts"]


def test_llm_d_finds_the_pod_and_its_topic_names_the_pod_and_the_model():
    pod = pods(render(VALUES["llm-d"]))["engine"]
    arguments, _ = command_of(pod["spec"]["containers"][0], pod_ip="10.0.0.7")
    events = json.loads(arguments[-1].removeprefix("--kv-events-config="))
    assert events["topic"] == f"kv@10.0.0.7:{port_of(pod, 'http')}@{MODEL}"
    assert pod["metadata"]["labels"]["llm-d.ai/inference-serving"] == "true"


def test_a_sidecar_for_the_node_is_admitted_and_lies_where_its_engines_look(kubectl, create):
    kubectl("label", "namespace", create[2], "--overwrite", "pod-security.kubernetes.io/enforce=privileged")
    objects = render({"perNode": {"enabled": True}})
    made = pods(objects)
    assert "pod/engine-kvsidecar created" in kubectl(*create, objects=[*objects, *made.values()])
    sidecar, engine = made["engine-kvsidecar"]["spec"], made["engine"]["spec"]
    assert len(engine["initContainers"]) == 1 and sidecar["volumes"][0] in engine["volumes"]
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
    pod = pods(render(VALUES[engine]))["engine"]
    arguments, _ = command_of(pod["spec"]["containers"][0])
    script = f"import argparse, importlib.util, sys\n{PARSERS[engine]}"
    script += "getattr(importlib.import_module(module), name)\nprint(model, options.port)"
    prefix = [os.environ["KVSIDECAR_DEV_WITH_SGLANG"]] if engine == "sglang" else []
    output = subprocess.check_output([*prefix, "python", "-c", script, *arguments], text=True)
    assert output.splitlines()[-1] == f"{MODEL} {port_of(pod, 'http')}"
