"""Starting, stopping and failing."""

import signal
import socket
import sys

import grpc
import psutil
import pytest
from grpc_health.v1 import health_pb2_grpc
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse

import openllm
from openllm.settings import HTTP_ONLY_SETTINGS
from openllm.testing import run_server
from openllm_client import GrpcClient, ServerTimeoutError
from openllm_core.exceptions import MissingDependencyError, UnsupportedError, ValidationError
from tests.support import program
from tests.support.grpc_server import (
    SMALL_WINDOW,
    WITHOUT_END,
    GrpcServerProcess,
    has_ended,
    pb,
    services,
)
from tests.support.server import PATIENCE, eventually
from tests.support.wire import KEY

NO_MODEL = "./no-such-model"


def test_a_port_that_another_grpc_server_would_share_is_named_before_any_loading():
    with socket.create_server(("127.0.0.1", 0), reuse_port=True) as taken:
        port = taken.getsockname()[1]
        with pytest.raises(ValidationError, match=f"{port} is in use"):
            openllm.start_grpc(NO_MODEL, port=port)


def test_settings_of_http_alone_are_refused_by_name():
    assert {"cors", "replicas", "served_model_name"} <= HTTP_ONLY_SETTINGS
    with pytest.raises(UnsupportedError, match="cors"):
        openllm.start_grpc(NO_MODEL, port=0, cors=True)
    assert "--cors" in program.openllm("start-grpc", NO_MODEL, "--port", 0, "--cors").error


def test_what_keeps_it_from_starting_is_raised(monkeypatch):
    with pytest.raises(ValidationError, match=r"no-such\.pem"):
        openllm.start_grpc(NO_MODEL, port=0, ssl_certfile="no-such.pem")
    with pytest.raises(openllm.OpenLLMException, match="no-such-model"):
        openllm.start_grpc(NO_MODEL, port=0)
    with pytest.raises(ValidationError, match="server_type"), run_server(NO_MODEL, server_type="grcp"):
        pass
    monkeypatch.setitem(sys.modules, "grpc_reflection", None)
    with pytest.raises(MissingDependencyError, match=r"-m pip install grpcio .* grpcio-reflection`"):
        openllm.start_grpc(NO_MODEL, port=0)


def test_the_port_is_held_while_loading_and_a_signal_then_leaves_no_process(tiny, tmp_path):
    (tmp_path / "slow.py").write_text("import time\nprint('loading', flush=True)\ntime.sleep(3600)\n")
    with GrpcServerProcess(tiny, llm_class="slow:Slow", cwd=tmp_path) as loading:
        eventually(lambda: "loading" in loading.log())
        [worker] = loading.workers()
        [held] = worker.net_connections()
        with pytest.raises(ValidationError, match="in use"):
            openllm.start_grpc(NO_MODEL, port=held.laddr.port)
        loading.process.send_signal(signal.SIGTERM)
        assert loading.process.wait(PATIENCE) == 0
        assert has_ended(worker)


def test_run_server_yields_a_client_and_the_servers_timeout_ends_a_call(tiny):
    before = set(psutil.Process().children())
    with run_server(tiny, server_type="grpc", api_key=KEY, server_timeout=0.5, prompt_lookup=False) as client:
        assert isinstance(client, GrpcClient)
        with pytest.raises(ServerTimeoutError, match="--server-timeout"):
            list(client.generate_stream("a", **WITHOUT_END))
        [worker] = set(psutil.Process().children()) - before
    assert not worker.is_running()


def test_ctrl_c_lets_a_running_call_finish_and_waits_for_no_watcher(tiny):
    with program.on_terminal("start-grpc", tiny, "--port", 0, "--no-prompt-lookup") as terminal:
        terminal.expect(r"Serving .* over gRPC at http://(\S+)\s")
        with grpc.insecure_channel(terminal.match[1], [*SMALL_WINDOW, ("grpc.enable_http_proxy", 0)]) as channel:
            stub, watcher = (
                services.OpenLLMStub(channel),
                health_pb2_grpc.HealthStub(channel).Watch(HealthCheckRequest()),
            )
            # Its window is small, so it cannot end before it is read.
            stream = stub.GenerateStream(pb.GenerateRequest(prompt="a", config=WITHOUT_END | {"max_new_tokens": 300}))
            first, _ = next(stream), next(watcher)
            terminal.sendintr()
            assert next(watcher).status == HealthCheckResponse.NOT_SERVING
            assert sum(len(delta.outputs[0].token_ids) for delta in [first, *stream]) == 300
            status, output = program.until_exit(terminal)
    assert status == 0
    assert "Traceback" not in output
