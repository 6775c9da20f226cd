"""gRPC workers that die, and a model that fails."""

import grpc
import pytest
from grpc import StatusCode
from grpc_health.v1 import health_pb2_grpc
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse

import openllm
from openllm_client import GrpcClient, ServerConnectionError
from tests.server.faulty_llm import FAILING_TOKEN, FATAL_TOKEN
from tests.support.checkout import ROOT
from tests.support.grpc_server import (
    ENDLESS,
    SHORT,
    SMALL_WINDOW,
    WITHOUT_END,
    GrpcServerProcess,
    has_ended,
    pb,
    refusal,
    services,
)
from tests.support.server import PATIENCE, eventually
from tests.support.wire import wait_for_load


def test_two_workers_share_the_port_one_that_dies_is_replaced_and_a_kill_leaves_none(tiny):
    with GrpcServerProcess(tiny, api_workers=2, prompt_lookup=False) as pair, GrpcClient(pair.address) as client:
        first, second = pair.workers()
        for worker in (first, second):
            [listening] = [each for each in worker.net_connections() if each.status == "LISTEN"]
            assert pair.address.endswith(f":{listening.laddr.port}")
        first.kill()
        eventually(lambda: len(set(pair.workers()) - {first}) == 2)
        [third] = set(pair.workers()) - {first, second}
        eventually(third.net_connections)
        stream = client.generate_stream("a", **WITHOUT_END)
        next(stream)
        pair.process.kill()
        with pytest.raises(ServerConnectionError, match="broke"):
            list(stream)
        eventually(lambda: has_ended(second) and has_ended(third))


def test_a_stalled_client_a_bug_and_a_failed_step_spare_the_server_and_a_dead_engine_shows_in_health(tiny):
    def ending_in(token_id):
        config = {"max_new_tokens": 8, "temperature": 0, "logit_bias": {token_id: 100}}
        return pb.GenerateRequest(prompt=tokenizer.decode([token_id] * 3), config=config)

    with GrpcServerProcess(tiny, llm_class="faulty_llm:FaultyLLM", cwd=ROOT / "tests" / "server") as faulty:
        tokenizer = openllm.LLM(tiny).tokenizer
        watcher = health_pb2_grpc.HealthStub(faulty.channel()).Watch(HealthCheckRequest(), timeout=PATIENCE)
        stalled = services.OpenLLMStub(faulty.channel(options=SMALL_WINDOW)).GenerateStream(ENDLESS)
        eventually(lambda: faulty.metric("openllm_errors_total", code="client_stalled"))
        wait_for_load(faulty)
        with pytest.raises(grpc.RpcError, match="read nothing"):
            list(stalled)

        message, trailers = refusal(faulty.stub.Generate, pb.GenerateRequest(prompt="crash"), StatusCode.INTERNAL)
        assert "secret" not in message
        assert f"request {trailers['x-request-id']} failed" in faulty.log()
        refusal(faulty.stub.Generate, ending_in(FAILING_TOKEN), StatusCode.INTERNAL)
        assert faulty.stub.Generate(SHORT).finished

        assert next(watcher).status == HealthCheckResponse.SERVING
        refusal(faulty.stub.Generate, ending_in(FATAL_TOKEN), StatusCode.UNAVAILABLE)
        assert next(watcher).status == HealthCheckResponse.NOT_SERVING
        with GrpcClient(faulty.address) as client:
            assert client.health() is False
