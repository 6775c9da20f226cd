"""What the relay in front of grpcio adds, and that it changes nothing else."""

import socket
import uuid
from urllib.parse import urlsplit

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from tests.support.grpc_server import SHORT, GrpcServerProcess, pb, refusal, services
from tests.support.server import PATIENCE

KEYS = ["first-key", "second-key"]
FIRST = [("x-api-key", KEYS[0])]


@pytest.fixture(scope="module")
def proxied(tiny):
    with GrpcServerProcess(tiny, allowed_host=["llm.example.com"], api_key=KEYS, threads=1) as process:
        yield process


def called(server, name):
    return server.channel(options=[("grpc.default_authority", name)])


def test_on_loopback_a_foreign_name_is_refused(grpc_server):
    channel = called(grpc_server, "rebound.example.com:3000")
    forged = [("openllm-authority", "localhost")]
    for method, request in [
        (services.OpenLLMStub(channel).Generate, SHORT),
        (health_pb2_grpc.HealthStub(channel).Check, health_pb2.HealthCheckRequest()),
    ] * 2:  # The second time, the name comes from the connection's table.
        message, trailers = refusal(method, request, grpc.StatusCode.PERMISSION_DENIED, metadata=forged)
        assert "--allowed-host" in message
        assert trailers["openllm-error-code"] == "host_not_allowed"


@pytest.mark.parametrize("name", ["LLM.example.com:443", "localhost:3000", "[::1]:3000"])
def test_allowed_and_local_names_get_in_with_any_metadata(proxied, name):
    stub = services.OpenLLMStub(called(proxied, name))
    for size in (0, 3000, 10, 3000):
        reply = stub.Generate(SHORT, metadata=[*FIRST, ("note", "x" * size)], timeout=PATIENCE)
        assert len(reply.outputs[0].token_ids) == 2


def test_keys_and_salts_share_no_prefix(proxied):
    prompt = f"{uuid.uuid4()} {uuid.uuid4()}"

    def cached(key, extra=""):
        request = pb.GenerateRequest(prompt=prompt, config={"max_new_tokens": 1, "extra_json": extra})
        return proxied.stub.Generate(request, metadata=[("x-api-key", key)], timeout=PATIENCE).num_cached_tokens > 0

    salt = '{"cache_salt": "a"}'
    assert [cached(KEYS[0]), cached(KEYS[1]), cached(KEYS[0], salt)] == [False] * 3
    assert [cached(KEYS[0]), cached(KEYS[1]), cached(KEYS[0], salt)] == [True] * 3


@pytest.mark.parametrize("frame", [b"\xff\xff\xff\x01\x04\0\0\0\x01", b"\0\0\x02\x01\x04\0\0\0\x01\xff\xff"])
def test_headers_that_are_too_large_or_not_hpack_end_only_their_connection(proxied, frame):
    address = urlsplit(proxied.address)
    with socket.create_connection((address.hostname, address.port), timeout=PATIENCE) as connection:
        connection.sendall(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\x04\0\0\0\0\0" + frame)
        while connection.recv(4096):
            pass
    assert proxied.stub.Generate(SHORT, metadata=FIRST, timeout=PATIENCE).finished
    assert "Traceback" not in proxied.log()
