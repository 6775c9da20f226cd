"""Keys, TLS, and clients that leave, wait or crowd in: with plain grpcio, and with our clients."""

import asyncio
import itertools
import sys
from contextlib import ExitStack
from functools import partial

import grpc
import psutil
import pytest
from grpc import StatusCode
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection_pb2, reflection_pb2_grpc

from openllm_client import (
    AsyncGrpcClient,
    AuthenticationError,
    GrpcClient,
    ServerConnectionError,
    ServerTimeoutError,
)
from openllm_client.grpc_transport import AsyncGrpcTransport, BlockingGrpcTransport
from openllm_core.exceptions import MissingDependencyError, OpenLLMException, OverloadedError, ValidationError
from tests.support.clients import open_client
from tests.support.grpc_server import ENDLESS, SHORT, WITHOUT_END, pb, refusal, services
from tests.support.scripted_server import closed_port
from tests.support.server import PATIENCE, eventually
from tests.support.wire import KEY, wait_for_load


@pytest.fixture(params=[GrpcClient, AsyncGrpcClient])
def connect(request, certificates, monkeypatch):
    """Makes a client of each kind in turn, which trusts the tests' authority and has the key."""
    monkeypatch.setenv("SSL_CERT_FILE", str(certificates / "authority.pem"))
    with ExitStack() as stack:
        yield partial(open_client, stack, request.param, api_key=KEY)


@pytest.fixture
def sleeps(monkeypatch):
    """The waits between attempts, recorded and not waited."""
    recorded = []

    async def record(self, seconds):
        recorded.append(seconds)

    for transport in (AsyncGrpcTransport, BlockingGrpcTransport):
        monkeypatch.setattr(transport, "sleep", record)
    return recorded


def test_it_listens_on_loopback_alone_and_no_other_server_can_share_its_port(guarded):
    port = int(guarded.address.rpartition(":")[2])
    processes = [psutil.Process(guarded.process.pid), *guarded.workers()]
    bound = [each.laddr for process in processes for each in process.net_connections() if each.status == "LISTEN"]
    assert {(address.ip, address.port) for address in bound} == {("127.0.0.1", port)}
    with pytest.raises(RuntimeError, match="Failed to bind"):
        grpc.server(None).add_insecure_port(f"127.0.0.1:{port}")


def test_everything_but_health_needs_a_key(guarded):
    channel = guarded.channel(with_key=False)
    for name in [*pb.DESCRIPTOR.services_by_name["OpenLLM"].methods_by_name, "NoSuchMethod"]:
        refusal(channel.unary_stream(f"/openllm.v1.OpenLLM/{name}"), b"", StatusCode.UNAUTHENTICATED)
    reflect = reflection_pb2_grpc.ServerReflectionStub(channel).ServerReflectionInfo
    refusal(reflect, iter([reflection_pb2.ServerReflectionRequest(list_services="")]), StatusCode.UNAUTHENTICATED)
    health, request = health_pb2_grpc.HealthStub(channel), health_pb2.HealthCheckRequest()
    assert health.Check(request).status == next(health.Watch(request)).status == health_pb2.HealthCheckResponse.SERVING
    assert guarded.metric("openllm_requests_total", route="other", status="401") == 2


def test_any_key_is_taken_in_either_header_and_no_other(guarded):
    generate = services.OpenLLMStub(guarded.channel(with_key=False)).Generate
    for header in [("authorization", f"Bearer {KEY}"), ("x-api-key", "second-key")]:
        assert generate(SHORT, metadata=[header]).finished
    for header in [("authorization", KEY), ("authorization", "Bearer "), ("x-api-key", KEY[:-1])]:
        refusal(generate, SHORT, StatusCode.UNAUTHENTICATED, metadata=[header])
    assert KEY not in guarded.log()


@pytest.mark.parametrize("method", ["Generate", "GenerateStream"])
def test_cancelling_stops_the_work_running_or_queued(guarded, method):
    before = guarded.metric("openllm_errors_total", code="client_hung_up")
    num_tokens = guarded.metric("openllm_completion_tokens_total")
    begin = guarded.stub.Generate.future if method == "Generate" else guarded.stub.GenerateStream
    running = begin(ENDLESS)
    wait_for_load(guarded, running=1)
    queued = begin(ENDLESS)
    wait_for_load(guarded, running=1, waiting=1)
    message, trailers = refusal(getattr(guarded.stub, method), SHORT, StatusCode.RESOURCE_EXHAUSTED)
    assert (trailers["openllm-error-code"], trailers["grpc-retry-pushback-ms"]) == ("overloaded", "1000"), message
    queued.cancel()
    wait_for_load(guarded, running=1)
    running.cancel()
    wait_for_load(guarded)
    eventually(lambda: guarded.metric("openllm_errors_total", code="client_hung_up") == before + 2)
    assert guarded.metric("openllm_completion_tokens_total") - num_tokens < 30_000
    assert "Traceback" not in guarded.log()


def test_a_deadline_stops_the_work(guarded):
    def is_counted_as_a_deadline():
        num_tokens = guarded.metric("openllm_completion_tokens_total")
        refusal(guarded.stub.Generate, ENDLESS, StatusCode.DEADLINE_EXCEEDED, timeout=1)
        wait_for_load(guarded)
        assert guarded.metric("openllm_completion_tokens_total") - num_tokens < 30_000
        return guarded.metric("openllm_errors_total", code="deadline_exceeded")

    # A call that reaches a busy server late has a later deadline there, and its end looks like a hang-up.
    eventually(is_counted_as_a_deadline)


def test_the_servers_defaults_and_adapters_reach_a_client(guarded, connect):
    client = connect(guarded.address)
    assert client.generate("a", logit_bias={7: 100, 8: 50}).outputs[0].token_ids == [8] * 5
    assert client.generate("a", logit_bias={7: 100}, suppress_tokens=[]).outputs[0].token_ids == [7] * 5
    assert client.generate("a", logit_bias={32: 100}).outputs[0].stop_reason == "0000"
    assert client.query("a", logit_bias={32: 100}, stop=[]) == "00000"
    assert dict(guarded.stub.Metadata(pb.MetadataRequest()).adapters) == {"poet": "lora"}
    base, poet = (client.generate("a b", adapter_name=name, prompt_logprobs=0) for name in (None, "poet"))
    assert base.prompt_logprobs[0] is None
    assert base.prompt_logprobs[1] != poet.prompt_logprobs[1]
    assert {delta.prompt for delta in client.generate_iterator("a b", ignore_eos=True)} == {"a b"}


def test_a_client_explains_a_wrong_key_and_tls_that_fails(guarded, grpc_server, connect, sleeps, monkeypatch):
    with pytest.raises(AuthenticationError, match="API key"):
        connect(guarded.address, api_key="wrong").query("a")
    with pytest.raises(ServerConnectionError, match="use http://"):
        connect(grpc_server.address.replace("http", "https")).query("a")
    monkeypatch.delenv("SSL_CERT_FILE")
    with pytest.raises(ServerConnectionError, match=r"not trusted.*SSL_CERT_FILE"):
        connect(guarded.address).query("a")
    assert sleeps == []
    with pytest.raises(ServerConnectionError, match="needs https://"):
        connect(guarded.address.replace("https", "http")).query("a")


def test_a_client_retries_a_closed_port_and_then_explains(connect, sleeps):
    with closed_port() as port:
        client = connect(f"127.0.0.1:{port}")
        with pytest.raises(ServerConnectionError, match=f"127.0.0.1:{port}.*openllm start-grpc"):
            next(client.generate_stream("a"))
        assert (len(sleeps), client.health()) == (2, False)


def test_a_client_waits_as_told_for_a_full_queue_and_gives_up_on_silence(guarded, connect, sleeps):
    running = guarded.stub.Generate.future(ENDLESS)
    wait_for_load(guarded, running=1)
    for ask in (lambda client: client.query("a"), lambda client: next(client.generate_stream("a"))):
        with pytest.raises(ServerTimeoutError, match="Raise the timeout"):
            ask(connect(guarded.address, 0.3))
        wait_for_load(guarded, running=1)
    queued = guarded.stub.Generate.future(ENDLESS)
    wait_for_load(guarded, running=1, waiting=1)
    with pytest.raises(OverloadedError):
        connect(guarded.address).query("a")
    assert sleeps == [1, 1]
    assert queued.cancel() and running.cancel()
    wait_for_load(guarded)


def test_closing_a_clients_stream_stops_the_work(guarded, connect):
    before = guarded.metric("openllm_errors_total", code="client_hung_up")
    stream = connect(guarded.address).generate_stream("a", **WITHOUT_END)
    next(stream)
    stream.close()
    eventually(lambda: guarded.metric("openllm_errors_total", code="client_hung_up") == before + 1)
    wait_for_load(guarded)


def test_closing_a_client_ends_its_open_stream(guarded, connect):
    client = connect(guarded.address)
    stream = client.generate_stream("a", **WITHOUT_END)
    next(stream)
    client.close()
    with pytest.raises(ServerConnectionError):
        list(stream)
    wait_for_load(guarded)


def test_a_call_cancelled_at_any_moment_leaves_no_work(guarded, certificates, monkeypatch):
    monkeypatch.setenv("SSL_CERT_FILE", str(certificates / "authority.pem"))
    client = AsyncGrpcClient(guarded.address, api_key=KEY, max_retries=1000)
    num_tokens = guarded.metric("openllm_completion_tokens_total")

    async def read_stream():
        return [chunk async for chunk in client.generate_stream("a", **WITHOUT_END)]

    async def cancel_ever_later():
        for power, ask in itertools.product(range(-14, -2), [partial(client.query, "a", **WITHOUT_END), read_stream]):
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(ask(), 2**power)
        await asyncio.to_thread(wait_for_load, guarded)

    asyncio.run(cancel_ever_later())
    assert guarded.metric("openllm_completion_tokens_total") - num_tokens < 30_000


def test_what_a_client_cannot_send_is_one_of_our_errors(guarded, connect):
    client = connect(guarded.address)
    for prompt in (5, "\ud800"):
        with pytest.raises(ValidationError, match="cannot be sent"):
            client.query(prompt)
    with pytest.raises(ValidationError, match="dict with a role"):
        client.chat(["Hi"])
    with pytest.raises(ValidationError, match="over the server's limit"):
        client.query("a" * 2**23)
    with pytest.raises(ValidationError, match="no path"):
        connect(f"{guarded.address}/llm")
    client.close()
    with pytest.raises(OpenLLMException, match="closed"):
        client.query("a")


def test_an_async_client_outlives_its_loop_and_ignores_a_proxy_on_loopback(grpc_server, monkeypatch):
    with closed_port() as port:
        monkeypatch.setenv("grpc_proxy", f"http://127.0.0.1:{port}")
        monkeypatch.setenv("no_grpc_proxy", "")
        client = AsyncGrpcClient(grpc_server.address, PATIENCE)
        assert [asyncio.run(client.health()) for _ in range(2)] == [True, True]


@pytest.mark.parametrize("client_class", [GrpcClient, AsyncGrpcClient])
def test_a_missing_extra_gives_the_command_that_installs_it(client_class, monkeypatch):
    monkeypatch.setitem(sys.modules, "grpc_health", None)
    with pytest.raises(MissingDependencyError, match="-m pip install grpcio protobuf grpcio-health-checking`"):
        client_class()
