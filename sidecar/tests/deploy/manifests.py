"""Reads the chart and examples/kubernetes as a cluster would."""

import base64
import copy
import json
import re
import subprocess

import yaml

from deploy.api_server import TOOLS
from rigs.harness import ROOT

CHART = ROOT / "examples/chart"
EXAMPLES = ROOT / "examples/kubernetes"


def read(name):
    return list(yaml.safe_load_all((EXAMPLES / name).read_text()))


def template(values, chart=CHART):
    command = [TOOLS / "helm", "template", "engine", chart, "--values=-"]
    return subprocess.run(command, input=json.dumps(values), capture_output=True, text=True)


def render(values, chart=CHART):
    result = template(values, chart)
    assert result.returncode == 0, result.stderr
    return list(filter(None, yaml.safe_load_all(result.stdout)))


def only(objects, kind):
    (found,) = [item for item in objects if item["kind"] == kind]
    return found


def config_of(objects):
    """The text of the sidecar's config file."""
    (holder,) = [item for item in objects if item["kind"] in ("ConfigMap", "Secret")]
    text = holder["data"]["config.toml"]
    return base64.b64decode(text).decode() if holder["kind"] == "Secret" else text


def pod_from(template, name):
    metadata = template.get("metadata", {}) | {"name": name}
    return copy.deepcopy({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": template["spec"]})


def pods(objects):
    """What a controller would make of each Deployment and DaemonSet. Admission refuses only pods."""
    owners = {
        item["metadata"]["name"]: item for item in objects if item["kind"] in ("Deployment", "DaemonSet")
    }
    return {name: pod_from(owner["spec"]["template"], name) for name, owner in owners.items()}


def command_of(container, pod_ip="127.0.0.1"):
    """Its command line and variables, with `$(NAME)` expanded as a kubelet does it."""
    variables = {}

    def expand(text):
        return re.sub(r"\$\((\w+)\)", lambda match: variables[match[1]], text)

    for variable in container.get("env", []):
        if "valueFrom" in variable:
            assert variable["valueFrom"] == {"fieldRef": {"fieldPath": "status.podIP"}}
        variables[variable["name"]] = expand(variable.get("value", pod_ip))
    return [expand(word) for word in container.get("command", []) + container["args"]], variables


def port_of(pod, name):
    containers = pod["spec"].get("initContainers", []) + pod["spec"]["containers"]
    ports = [port for container in containers for port in container.get("ports", [])]
    (number,) = [port["containerPort"] for port in ports if port["name"] == name]
    return number


def sidecar_of(pod):
    containers = pod["spec"].get("initContainers", []) + pod["spec"]["containers"]
    (sidecar,) = [container for container in containers if container["name"] == "kvsidecar"]
    return sidecar
