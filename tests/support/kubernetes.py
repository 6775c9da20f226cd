"""deploy/kubernetes.yaml, by kind."""

import re

import yaml

from tests.support.checkout import ROOT

OBJECTS = {each["kind"]: each for each in yaml.safe_load_all((ROOT / "deploy/kubernetes.yaml").read_bytes())}
POD = OBJECTS["Deployment"]["spec"]["template"]
(CONTAINER,) = POD["spec"]["containers"]
(SCRAPE,) = OBJECTS["PodMonitor"]["spec"]["podMetricsEndpoints"]
PROBES = [CONTAINER[f"{kind}Probe"]["httpGet"] for kind in ("startup", "readiness", "liveness")]
SCALING_METRICS = [each["pods"]["metric"]["name"] for each in OBJECTS["HorizontalPodAutoscaler"]["spec"]["metrics"]]


def container_environment(secret):
    """The variables as the kubelet would set them, given the Secret's data."""
    variables = {}
    for each in CONTAINER["env"]:
        if "valueFrom" in each:
            variables[each["name"]] = secret[each["valueFrom"]["secretKeyRef"]["key"]]
        else:
            variables[each["name"]] = re.sub(r"\$\((\w+)\)", lambda match: variables[match[1]], each["value"])
    return variables
