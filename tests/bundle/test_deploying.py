"""The Kubernetes example against the server's own names, and the guards under BentoML's supervisor."""

from types import SimpleNamespace

import psutil
import pytest
import uvicorn.config
from prometheus_client.parser import text_string_to_metric_families

from openllm.server import metrics
from openllm.server.http import service
from openllm.server.http.dialects import ROUTES
from openllm.settings import ServerSettings
from openllm_core import EngineConfig
from tests.support.kubernetes import CONTAINER, OBJECTS, POD, PROBES, SCALING_METRICS, SCRAPE, container_environment


def test_its_routes_and_its_port_exist():
    is_public = {route.path: route.public for route in ROUTES}
    assert [is_public[probe["path"]] for probe in PROBES] == [True] * 3
    assert is_public[SCRAPE["path"]] is False
    (port,) = CONTAINER["ports"]
    assert port["containerPort"] == ServerSettings().port
    (offered,) = OBJECTS["Service"]["spec"]["ports"]
    assert {offered["targetPort"], SCRAPE["port"], *(probe["port"] for probe in PROBES)} == {port["name"]}


def test_its_objects_find_each_other():
    labels = POD["metadata"]["labels"]
    assert OBJECTS["Service"]["spec"]["selector"] == labels
    assert [OBJECTS[kind]["spec"]["selector"]["matchLabels"] for kind in ("Deployment", "PodMonitor")] == [labels] * 2
    target = OBJECTS["HorizontalPodAutoscaler"]["spec"]["scaleTargetRef"]
    assert OBJECTS[target["kind"]]["metadata"]["name"] == target["name"]


def test_it_scales_on_gauges_that_exist():
    types = {family.name: family.type for family in text_string_to_metric_families(metrics.render().decode())}
    assert "openllm_requests_waiting" in SCALING_METRICS
    assert {types[name] for name in SCALING_METRICS} == {"gauge"}


def test_its_variables_are_settings_and_requests_can_finish(monkeypatch):
    variables = container_environment({"api-key": "one", SCRAPE["authorization"]["credentials"]["key"]: "two"})
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    read = ServerSettings.read_environment() | EngineConfig.read_environment()
    assert {f"OPENLLM_{name.upper()}" for name in read} == {name for name in variables if name.startswith("OPENLLM")}
    assert read["api_key"] == ("one", "two")
    pause = int(CONTAINER["lifecycle"]["preStop"]["exec"]["command"][-1])
    assert POD["spec"]["terminationGracePeriodSeconds"] > pause + read["server_timeout"]


@pytest.mark.parametrize(("bound", "host"), [(["127.0.0.1", "0.0.0.0"], "0.0.0.0"), (["::1"], "::1")])
def test_the_host_check_follows_what_bentoml_has_bound(monkeypatch, bound, host):
    # No test listens beyond loopback. tests/full/bento has a real socket there.
    sockets = [SimpleNamespace(laddr=SimpleNamespace(ip=ip), status=psutil.CONN_LISTEN) for ip in bound]
    warnings = []
    monkeypatch.setattr(psutil.Process, "net_connections", lambda self, kind: sockets)
    monkeypatch.setattr(uvicorn.config, "HTTP_PROTOCOLS", {})
    monkeypatch.setattr(service, "configure_logging", lambda debug: None)
    monkeypatch.setattr(service.logger, "warning", warnings.append)
    assert service._as_bentoml_worker(ServerSettings()).host == host
    assert ["OPENLLM_API_KEY" in warning for warning in warnings] == [True] * (host == "0.0.0.0")
