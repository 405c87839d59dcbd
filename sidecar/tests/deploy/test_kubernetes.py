"""The chart and examples/kubernetes, against a real API server that enforces the `restricted` level."""

import json
import os
import re
import subprocess
import urllib.request

import pytest
import tomllib

from deploy.api_server import cluster
from deploy.manifests import (
    CHART,
    EXAMPLES,
    command_of,
    config_of,
    only,
    pods,
    port_of,
    read,
    render,
    sidecar_of,
    template,
)
from rigs.harness import BINARY, MODEL, eventually, free_port, running

VALUES = {
    "vllm": {},
    "sglang": read("sglang-values.yaml")[0],
    "llm-d": read("llm-d-values.yaml")[0],
    "openshift": read("openshift-values.yaml")[0],
    "settings": {
        "size": "1.5GiB",
        "tiers": ["valkey://[::1]:1?password_env=PASSWORD", "valkey://127.0.0.1:1"],
        "secrets": ["stores"],
        "settings": {"max-age": "24h", "quota": ["a=1Mi", "b=2Mi"], "reuse-chunks": 2_000_000, "warm": False},
        "ipv6": True,
        "engine": {"secrets": ["hub"]},
    },
}


MODELS = {"persistentVolumeClaim": {"claimName": "models"}}
NODES = {"nodeSelectorTerms": [{"matchExpressions": [{"key": "gpu", "operator": "Exists"}]}]}
SPREAD = {"maxSkew": 1, "topologyKey": "zone", "whenUnsatisfiable": "ScheduleAnyway", "labelSelector": {}}
POD_FIELDS = {
    "runtimeClassName": "nvidia",
    "priorityClassName": "serving",
    "schedulerName": "volcano",
    "affinity": {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": NODES}},
    "topologySpreadConstraints": [SPREAD],
    "nodeSelector": {"pool": "gpu"},
    "imagePullSecrets": [{"name": "registry"}],
}


@pytest.fixture(scope="module")
def kubectl(tmp_path_factory):
    with cluster(tmp_path_factory.mktemp("cluster")) as kubectl:
        yield kubectl


@pytest.fixture
def create(kubectl):
    """The arguments that create objects in a new, restricted namespace."""
    return "create", "--namespace", kubectl.namespace(), "--validate=strict", "--filename=-"


def admitted(kubectl, create, pod):
    """The pod as the server has completed it."""
    return json.loads(kubectl(*create, "--output=json", objects=[pod]))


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


def test_the_usual_values_reach_the_pod_and_its_objects(kubectl, create):
    mount, variable = {"name": "tls", "mountPath": "/run/tls"}, {"name": "AWS_REGION", "value": "eu-west-1"}
    values = POD_FIELDS | {
        "serviceAccount": {"create": True, "annotations": {"role": "s3"}},
        "service": {"type": "NodePort", "annotations": {"for": "service"}},
        "strategy": {"type": "Recreate"},
        "annotations": {"for": "deployment"},
        "podAnnotations": {"for": "pod"},
        "podLabels": {"team": "a"},
        "podSecurityContext": {"runAsUser": 1000},
        "securityContext": {"runAsUser": 1001},
        "env": [variable],
        "volumes": [{"name": "tls", "secret": {"secretName": "tls"}}],
        "volumeMounts": [mount],
        "engine": {"home": MODELS, "securityContext": {"runAsUser": 1002}, "labels": {"role": "b"}},
    }
    runtime = {"apiVersion": "node.k8s.io/v1", "kind": "RuntimeClass", "handler": "nvidia"}
    kubectl(*create, objects=[runtime | {"metadata": {"name": "nvidia"}}])
    kubectl("create", "priorityclass", "serving", "--value=1000")
    kubectl(*create, objects=(objects := render(values)))
    pod = admitted(kubectl, create, pods(objects)["engine"])
    spec, sidecar, (engine,) = pod["spec"], sidecar_of(pod), pod["spec"]["containers"]

    assert POD_FIELDS.items() <= spec.items() and spec["serviceAccountName"] == "engine"
    assert [part["securityContext"]["runAsUser"] for part in (spec, sidecar, engine)] == [1000, 1001, 1002]
    assert mount in sidecar["volumeMounts"] and variable in sidecar["env"]
    assert {"name": "home"} | MODELS in spec["volumes"]
    assert {"team": "a", "role": "b"}.items() <= pod["metadata"]["labels"].items()
    for item in (pod, only(objects, "Deployment"), only(objects, "Service")):
        assert item["metadata"]["annotations"]["for"] == item["kind"].lower()
    assert only(objects, "Deployment")["spec"]["strategy"] == {"type": "Recreate"}
    assert only(objects, "Service")["spec"]["type"] == "NodePort"
    assert only(objects, "ServiceAccount")["metadata"]["annotations"] == {"role": "s3"}


def test_by_default_an_upgrade_needs_no_spare_gpu_and_a_mount_changes_no_file():
    spec = only(render({}), "Deployment")["spec"]
    assert spec["strategy"]["rollingUpdate"] == {"maxSurge": 0, "maxUnavailable": 1}
    assert spec["template"]["spec"]["securityContext"]["fsGroupChangePolicy"] == "OnRootMismatch"


def test_the_values_for_openshift_name_no_user_or_group():
    assert not re.findall(r'"(runAsUser|runAsGroup|fsGroup)"', json.dumps(render(VALUES["openshift"])))


@pytest.mark.parametrize(
    ("values", "limit", "quality"),
    [
        ({}, "4", "Burstable"),
        ({"cpu": "6500m"}, "6500m", "Guaranteed"),
        ({"cpu": 2, "cpuLimit": 2}, "2", "Guaranteed"),
    ],
)
def test_a_resource_quota_admits_the_pod_of_an_engine_with_limits(kubectl, create, values, limit, quality):
    hard = {f"{bound}.{what}": "1Ti" for bound in ("requests", "limits") for what in ("cpu", "memory")}
    quota = {"apiVersion": "v1", "kind": "ResourceQuota", "metadata": {"name": "all"}, "spec": {"hard": hard}}
    kubectl(*create, objects=[quota])
    # The server enforces only what the controller has copied to the status, and no controller runs here.
    status = json.dumps({"status": {"hard": hard, "used": dict.fromkeys(hard, "0")}})
    kubectl("patch", "quota", "all", *create[1:3], "--subresource=status", "--patch", status)
    unlimited = pods(render({}))["engine"]
    eventually(
        lambda: (
            "must specify limits.cpu"
            in kubectl.attempt(*create, "--dry-run=server", objects=[unlimited]).stderr
        )
    )

    values = values | {"engine": {"resources": {"limits": {"cpu": 4, "memory": "16Gi"}}}}
    pod = admitted(kubectl, create, pods(render(values))["engine"])
    assert (sidecar_of(pod)["resources"]["limits"]["cpu"], pod["status"]["qosClass"]) == (limit, quality)


@pytest.mark.parametrize("per_node", [False, True])
def test_new_settings_change_the_config_file_and_no_pod(per_node):
    before = {"maxSize": "32Gi", "perNode": {"enabled": per_node}}
    settings = {"quota": ["a=1Gi"], "keep-size": "25%", "tier-key-file": "/etc/kvsidecar/keys"}
    after = before | {"size": "32Gi", "settings": settings, "tiers": ["valkey://:word@valkey"]}
    after["disk"] = {"size": "1.5 Ti", "options": {"write_rate": "7TB/day"}}
    assert pods(render(before)) == pods(render(after))
    assert tomllib.loads(config_of(render(after))) == settings | {
        "size": "32Gi",
        "log-format": "json",
        "tier": ["file:///var/cache/kvsidecar/tier?size=1.5Ti&write_rate=7TB/day", *after["tiers"]],
    }


@pytest.mark.parametrize(
    "tier",
    [
        "valkey://:hunter2@valkey",
        "s3://bucket?access_key_id=a&secret_access_key=hunter2",
        "s3://bucket?Session-Token=hunter2",
        "mooncake://master?metadata_server=redis%3A%2F%2F%3Ahunter2%40redis",
    ],
)
def test_a_url_with_credentials_is_kept_in_a_secret(tier):
    objects = render({"tiers": [tier]})
    assert tier in config_of([only(objects, "Secret")]) and "hunter2" not in json.dumps(objects)


def test_the_sidecar_takes_its_settings_and_answers_its_probes_and_monitor(make_sidecar, tmp_path):
    settings = VALUES["settings"]["settings"] | {"tier-key-file": "/etc/kvsidecar/keys"}
    values = {"size": "64Mi", "maxSize": "1Gi", "disk": {"size": "64 Mi"}, "podMonitor": {"enabled": True}}
    objects = render(VALUES["settings"] | values | {"settings": settings})
    pod = pods(objects)["engine"]
    container = sidecar_of(pod)
    monitor = only(objects, "PodMonitor")["spec"]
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

    mounts = "|".join(mount["mountPath"] for mount in container["volumeMounts"])
    (tmp_path / "config").write_text(re.sub(mounts, str(tmp_path), config_of(objects)))
    (tmp_path / "keys").write_text("ab" * 32)
    sidecar, port = make_sidecar(), free_port()
    variables["KVSIDECAR_CONFIG"] = str(tmp_path / "config")
    variables |= {"KVSIDECAR_HTTP": f"[::]:{port}", "PASSWORD": "password"}
    variables |= {"KVSIDECAR_SOCKET": sidecar.socket, "KVSIDECAR_POOL": str(sidecar.pool)}
    with running([BINARY, *arguments], tmp_path / "log", **variables) as process:
        eventually(lambda: process.poll() is not None or sidecar.is_listening(), 60)
        assert process.poll() is None, (tmp_path / "log").read_text()
        stats = sidecar.stats()
        assert [tenant["quota_bytes"] >> 20 for tenant in stats["tenants"]] == [1, 2]
        assert [tier["encrypted"] for tier in stats["tiers"]] == [True] * 3
        assert (stats["size_bytes"], stats["tiers"][0]["name"]) == (64 << 20, f"file://{tmp_path}/tier")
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

    roomy = pods(render({"size": "64Mi", "maxSize": size}))["engine"]
    assert sidecar_of(roomy)["resources"] == sidecar_of(pod)["resources"]
    assert roomy["spec"]["volumes"] == pod["spec"]["volumes"]


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ({"size": 16}, "size"),
        ({"size": "16G"}, "size"),
        ({"size": "17Gi", "maxSize": "16Gi"}, "maxSize"),
        ({"disk": {"size": "500G"}}, "disk"),
        ({"disk": {"volume": {"claimName": "kv"}}}, "disk"),
        ({"prometheusRule": {"enabled": True}}, "podMonitor.enabled"),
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


def probes_of(container):
    return {name: probe for name, probe in container.items() if name.endswith("Probe")}


def test_the_patch_adds_the_sidecar_to_a_deployment_and_keeps_it_restricted_and_guaranteed(kubectl, create):
    deployment = read("valkey.yaml")[0]
    spec = deployment["spec"]["template"]["spec"]
    spec["volumes"] = [{"name": "shm", "emptyDir": {"medium": "Memory"}}]
    spec["containers"][0] |= {"name": "vllm", "volumeMounts": [{"name": "shm", "mountPath": "/dev/shm"}]}
    spec["containers"][0]["resources"] = {"limits": {"cpu": "4", "memory": "16Gi"}}
    kubectl(*create, objects=[deployment])
    patch = ["patch", "deployment", "valkey", "--patch-file", EXAMPLES / "add-sidecar.yaml"]
    pod = pods([json.loads(kubectl(*patch, "--namespace", create[2], "--output=json"))])["valkey"]
    assert admitted(kubectl, create, pod)["status"]["qosClass"] == "Guaranteed"
    assert "fsGroup" not in pod["spec"]["securityContext"]
    charts = admitted(kubectl, create, pods(render({}))["engine"])
    assert probes_of(sidecar_of(pod)) == probes_of(sidecar_of(charts))
    (engine,) = pod["spec"]["containers"]
    assert engine["command"] == ["valkey-server"] and len(engine["volumeMounts"]) == 2
    assert sidecar_of(pod)["volumeMounts"][0] in engine["volumeMounts"]


def test_the_other_patches_have_the_same_containers():
    shim, sidecar = read("add-sidecar.yaml")[0]["spec"]["template"]["spec"]["initContainers"]
    (kserve,) = read("kserve.yaml")[0]["spec"]["predictor"]["initContainers"]
    assert kserve == sidecar | {"volumeMounts": [{"name": "devshm", "mountPath": "/dev/shm"}]}
    del sidecar["livenessProbe"]
    for pod in read("leader-worker-set.yaml")[0]["spec"]["leaderWorkerTemplate"].values():
        assert pod["spec"]["initContainers"] == [shim, sidecar]


def test_llm_d_finds_the_pod_and_its_topic_names_the_pod_and_the_model():
    pod = pods(render(VALUES["llm-d"]))["engine"]
    arguments, _ = command_of(pod["spec"]["containers"][0], pod_ip="10.0.0.7")
    events = json.loads(arguments[-1].removeprefix("--kv-events-config="))
    assert events["topic"] == f"kv@10.0.0.7:{port_of(pod, 'http')}@{MODEL}"
    assert pod["metadata"]["labels"]["llm-d.ai/inference-serving"] == "true"


def test_a_sidecar_for_the_node_is_admitted_and_lies_where_its_engines_look(kubectl, create):
    kubectl("label", "namespace", create[2], "--overwrite", "pod-security.kubernetes.io/enforce=privileged")
    objects = render(VALUES["openshift"] | {"perNode": {"enabled": True}, "affinity": POD_FIELDS["affinity"]})
    made = pods(objects)
    assert "pod/engine-kvsidecar created" in kubectl(*create, objects=[*objects, *made.values()])
    sidecar, engine = made["engine-kvsidecar"]["spec"], made["engine"]["spec"]
    assert len(engine["initContainers"]) == 1 and sidecar["volumes"][0] in engine["volumes"]
    assert sidecar["containers"][0]["volumeMounts"][0] in engine["containers"][0]["volumeMounts"]
    assert sidecar["securityContext"]["runAsGroup"] in engine["securityContext"]["supplementalGroups"]
    assert sidecar["affinity"] == engine["affinity"]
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
assert (config.kv_role, config.kv_connector_extra_config) == ("kv_consumer", {"audit": 0.5})
""",
    "sglang": """
from sglang.srt.server_args import ServerArgs
assert importlib.util.find_spec(sys.argv[3])
parser = argparse.ArgumentParser()
ServerArgs.add_cli_args(parser)
options = parser.parse_args(sys.argv[4:])
config = options.unified_cache_external_linker_config
model, module, name = options.model_path, config["linker_module_path"], config["linker"]
assert config["linker_extra_config"] == {"audit": 0.5}
""",
}


@pytest.mark.slow
@pytest.mark.parametrize("engine", PARSERS)
def test_the_engine_parses_its_arguments_and_finds_the_connector(engine):
    values = VALUES[engine].get("engine", {}) | {"connector": {"audit": 0.5}, "role": "kv_consumer"}
    pod = pods(render({"engine": values}))["engine"]
    arguments, _ = command_of(pod["spec"]["containers"][0])
    script = f"import argparse, importlib.util, sys\n{PARSERS[engine]}"
    script += "getattr(importlib.import_module(module), name)\nprint(model, options.port)"
    prefix = [os.environ["KVSIDECAR_DEV_WITH_SGLANG"]] if engine == "sglang" else []
    output = subprocess.check_output([*prefix, "python", "-c", script, *arguments], text=True)
    assert output.splitlines()[-1] == f"{MODEL} {port_of(pod, 'http')}"
