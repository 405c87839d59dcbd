"""Reads the chart and examples/kubernetes as a cluster would."""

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


def template(values):
    command = [TOOLS / "helm", "template", "engine", CHART, "--values=-"]
    return subprocess.run(command, input=json.dumps(values), capture_output=True, text=True)


def render(values):
    result = template(values)
    assert result.returncode == 0, result.stderr
    return list(filter(None, yaml.safe_load_all(result.stdout)))


def pods(objects):
    """What a controller would make of each Deployment and DaemonSet. Admission refuses only pods."""
    made = {}
    for deployment in (item for item in objects if item["kind"] in ("Deployment", "DaemonSet")):
        name, template = deployment["metadata"]["name"], copy.deepcopy(deployment["spec"]["template"])
        template["metadata"]["name"] = name
        made[name] = {"apiVersion": "v1", "kind": "Pod"} | template
    return made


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
