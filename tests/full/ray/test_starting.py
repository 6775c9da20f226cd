"""What is refused before Ray starts, and how a cluster of our own ends when things go wrong."""

import socket
import ssl
import subprocess
import sys

import pytest
import trustme

import openllm
from openllm.machine.devices import Machine
from openllm.server.config import ServiceSettings
from openllm.server.ray.messages import Brief
from openllm.server.ray.shares import Reservation, share_cluster, share_machine
from openllm_core.exceptions import ValidationError
from tests.full.ray.clusters import PATH, SHORT, STREAM, Replicated, descendants, wait_for_end
from tests.support.server import PATIENCE
from tests.support.wire import KEY


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"replicas": "3:2"}, "MIN:MAX"),
        ({"replicas": 10_000, "device": "cpu"}, "10000 replicas"),
        ({"api_workers": 2}, "api_workers"),
        ({"workers_per_resource": 2}, "workers_per_resource"),
        ({"ssl_certfile": "no-such.pem"}, "no-such.pem"),
        ({"ray_address": "ray://127.0.0.1:10001"}, "HOST:PORT"),
        ({"ray_address": "127.0.0.1:port"}, "HOST:PORT"),
        ({"ray_address": "127.0.0.1:6379", "device": "1"}, "--device"),
    ],
)
def test_a_bad_setting_is_named(settings, words):
    with pytest.raises(ValidationError, match=words):
        openllm.start("./no-such-model", **{"replicas": 1, "port": 0} | settings)


def test_a_taken_port_and_an_absent_cluster_are_named_before_any_loading():
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        port = bound.getsockname()[1]
        with pytest.raises(ValidationError, match="No Ray cluster answers"):
            openllm.start("./no-such-model", replicas=1, ray_address=f"127.0.0.1:{port}")
        bound.listen()
        with pytest.raises(ValidationError, match=f"{port} is in use"):
            openllm.start("./no-such-model", replicas=1, port=port)


def test_ray_is_not_imported_before_its_variables_are_set():
    code = "import sys, openllm.server.ray.launch, openllm.server.ray.front; print(*sys.modules)"
    assert "ray" not in subprocess.check_output([sys.executable, "-c", code], text=True).split()


def test_replicas_that_span_gpus_each_get_their_own():
    machine = Machine(cores=(0, 1), num_cpus=2, gpus=("0", "1", "2", "3"))
    two = ServiceSettings.of(model_id="m", replicas="1:2", tensor_parallel_size=2)
    assert [placement.gpus for placement in share_machine(two, machine)] == [("0", "1"), ("2", "3")]
    with pytest.raises(ValidationError, match="need 6 and there are 4"):
        share_machine(ServiceSettings.of(model_id="m", replicas=3, tensor_parallel_size=2), machine)


@pytest.mark.parametrize(
    ("settings", "nodes", "expected"),
    [
        ({"replicas": 2}, [{"CPU": 8}, {"CPU": 8}], (8, 0)),
        ({"replicas": "1:3"}, [{}, {"CPU": 8}, {"CPU": 8}], (4, 0)),
        ({"replicas": 2, "threads": 3}, [{"CPU": 8}], (3, 0)),
        ({"replicas": 9}, [{"CPU": 8}], (1, 0)),
        ({"replicas": 2}, [{"CPU": 8}, {"CPU": 8, "GPU": 4}], (1, 1)),
        ({"replicas": 2, "device": "cpu"}, [{"CPU": 8, "GPU": 4}], (4, 0)),
        ({"replicas": 2, "device": "all"}, [{"CPU": 8}], (1, 1)),
        ({"replicas": 1, "tensor_parallel_size": 2, "pipeline_parallel_size": 2}, [{"CPU": 8, "GPU": 4}], (1, 4)),
    ],
)
def test_what_a_replica_reserves_on_a_running_cluster(settings, nodes, expected):
    assert share_cluster(ServiceSettings.of(model_id="m", **settings), nodes) == Reservation(*expected)


def test_ray_is_handed_no_key_and_a_replica_no_cluster(monkeypatch):
    monkeypatch.setenv("OPENLLM_API_KEY", KEY)
    monkeypatch.setenv("OPENLLM_RAY_ADDRESS", "127.0.0.1:6379")
    monkeypatch.setenv("OPENLLM_MAX_QUEUE", "7")
    settings = ServiceSettings.of(model_id="m", replicas=2, api_key=KEY, ray_address="127.0.0.1:6379")
    brief = Brief.of(settings, Reservation(1, 1), {})
    assert (brief.settings.given, brief.variables) == ({"model_id": "m"}, {"OPENLLM_MAX_QUEUE": "7"})


def test_a_model_that_cannot_load_is_one_line(tmp_path):
    with Replicated(tmp_path, tmp_path / "missing", replicas=1) as failing:
        assert failing.process.wait(PATIENCE) != 0
        (line,) = failing.log().splitlines()
        assert "missing" in line
        assert "did not load" not in line  # The library's own words, not those for an unexpected error.


def test_it_streams_over_tls_and_sigkill_leaves_no_process(tmp_path):
    authority, trust = trustme.CA(), ssl.create_default_context()
    authority.configure_trust(trust)
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(tmp_path / "cert.pem")
    with Replicated(tmp_path, replicas=1, ssl_certfile="cert.pem", cwd=tmp_path, verify=trust) as secure:
        assert secure.address.startswith("https://")
        assert secure.http.post(PATH, json=SHORT).is_success
        family = descendants(secure.process)
        assert {"gcs_server", "raylet"} <= {process.name() for process in family}
        with secure.http.stream("POST", PATH, json=STREAM) as stream:
            lines = stream.iter_lines()
            assert next(filter(None, lines))
            secure.process.kill()
            wait_for_end(family)
