"""What a client sends, and where."""

import asyncio
import inspect
import itertools
import json
import ssl
import subprocess
import sys

import pydantic
import pytest
import trustme

import openllm_client
from openllm_client import AsyncHTTPClient, HTTPClient, ServerConnectionError
from openllm_core.exceptions import OpenLLMException, UnsupportedError, ValidationError
from tests.support.scripted_server import DONE, event, generation, reply, scripted, stream

HELLO = reply(generation("hello"))
HI = [{"role": "user", "content": "Hi"}]


@pytest.mark.parametrize(
    ("given", "variable", "expected"),
    [
        (None, None, "http://localhost:3000"),
        (None, "", "http://localhost:3000"),
        (None, "127.0.0.1:8000", "http://127.0.0.1:8000"),
        ("localhost:1", "127.0.0.1:8000", "http://localhost:1"),
        (" https://localhost/llm/ \r\n", None, "https://localhost/llm"),
        ("http://localhost:3000/v1/", None, "http://localhost:3000"),
        ("[::1]:3000", None, "http://[::1]:3000"),
        ("http://me:secret@localhost:1", None, "http://localhost:1"),
    ],
)
def test_the_address(connect, monkeypatch, given, variable, expected):
    if variable is not None:
        monkeypatch.setenv("OPENLLM_ENDPOINT", variable)
    assert connect(given).address == expected


@pytest.mark.parametrize(
    "arguments",
    [
        *({"address": text} for text in ["ftp://localhost", "http://", ":3000", "local host", "a:b", "a:99999"]),
        *({"timeout": value} for value in [0, -1, float("nan"), "9"]),
        {"max_retries": -1},
        {"api_key": "two\nlines"},
    ],
    ids=str,
)
def test_a_bad_argument_is_refused_by_name(arguments):
    with pytest.raises(ValidationError) as raised:
        HTTPClient(**arguments)
    assert [raised.value.param] == list(arguments)


def test_the_key_comes_from_the_argument_or_the_variable(connect, monkeypatch):
    with scripted(HELLO) as server:
        connect(server.address).query("p")
        monkeypatch.setenv("OPENLLM_API_KEY", "set\r\n")
        connect(server.address).query("p")
        connect(server.address, api_key="given").query("p")
    sent = [request.headers.get("authorization") for request in server.requests]
    assert sent == [None, "Bearer set", "Bearer given"]


def test_of_a_servers_list_of_keys_the_first_is_sent(connect, monkeypatch):
    monkeypatch.setenv("OPENLLM_API_KEY", '["one", "two"]')
    with scripted(HELLO) as server:
        connect(server.address).query("p")
    assert [request.headers["authorization"] for request in server.requests] == ["Bearer one"]


def test_only_what_the_caller_set_is_sent(connect):
    with scripted(HELLO) as server:
        client = connect(server.address + "/prefix")
        client.query("p", top_k=None)
        client.generate("p", {"generation_config": {"top_k": 3, "seed": 1}}, "END", "poet", seed=0)
    assert [request.body for request in server.requests] == [
        {"prompt": "p"},
        {"prompt": "p", "llm_config": {"top_k": 3, "seed": 0}, "stop": ["END"], "adapter_name": "poet"},
    ]
    assert server.requests[0].path == "/prefix/v1/generate"


def test_a_chat_too_holds_only_what_the_caller_set(connect):
    with scripted(reply({"choices": [{"message": {"content": "hello"}, "finish_reason": "stop"}]})) as server:
        assert connect(server.address).chat(HI, temperature=0, top_k=None).text == "hello"
    assert [request.body for request in server.requests] == [{"messages": HI, "temperature": 0}]


def test_a_class_allows_no_keys_but_its_fields(connect):
    with scripted(HELLO) as server:
        connect(server.address).query("p", response_format=pydantic.create_model("City", name=str))
    assert (
        server.requests[0].body["llm_config"]["response_format"]["json_schema"]["schema"]["additionalProperties"]
        is False
    )


def test_what_cannot_be_sent_or_returned_is_refused_before_any_request(connect):
    with scripted(HELLO) as server:
        client = connect(server.address)
        with pytest.raises(ValidationError, match="temprature"):
            client.chat(HI, temprature=0)
        with pytest.raises(UnsupportedError, match="logprobs"):
            client.chat(HI, logprobs=1)
        with pytest.raises(UnsupportedError, match="one answer"):
            client.chat(HI, n=2)
        with pytest.raises(ValidationError, match="JSON"):
            client.query("p", temperature=float("nan"))
        client.close()
        with pytest.raises(OpenLLMException, match="closed"):
            client.query("p")
    assert server.requests == []


def test_tls_is_verified(connect, sleeps, tmp_path, monkeypatch):
    authority, context = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    with scripted(HELLO, tls=context) as server:
        with pytest.raises(ServerConnectionError, match=r"not trusted.*SSL_CERT_FILE"):
            connect(server.address).query("p")
        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
        assert connect(server.address).query("p") == "hello"
    assert sleeps == []


def test_a_proxy_is_not_asked_for_a_local_server(connect, monkeypatch):
    with scripted(HELLO) as server, scripted(reply(generation("proxied"))) as proxy:
        monkeypatch.setenv("http_proxy", proxy.address)
        monkeypatch.setenv("no_proxy", "")
        assert connect(server.address).query("p") == "hello"


def test_an_async_client_outlives_its_event_loop():
    with scripted(HELLO) as server:
        client = AsyncHTTPClient(server.address)
        assert [asyncio.run(client.query("p")) for _ in range(3)] == ["hello"] * 3
    assert len(server.requests) == 3


def test_a_call_cancelled_at_any_moment_leaves_no_connection():
    connections = set()

    class Answering(asyncio.Protocol):
        def connection_made(self, transport):
            self.transport = transport
            connections.add(self)

        def data_received(self, data):
            if data.endswith(b"}"):
                body = json.dumps(generation("hello")).encode()
                self.transport.write(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body))

        def connection_lost(self, error):
            connections.remove(self)

    async def cancel_ever_later():
        async with await asyncio.get_running_loop().create_server(Answering, "127.0.0.1", 0) as server:
            client = AsyncHTTPClient(f"127.0.0.1:{server.sockets[0].getsockname()[1]}")
            for num_turns in itertools.count():
                call = asyncio.create_task(client.query("p"))
                for _ in range(num_turns):
                    await asyncio.sleep(0)
                if not call.cancel():
                    break
                await asyncio.wait([call])
            assert (call.result(), num_turns > 5) == ("hello", True)
            async with asyncio.timeout(30):
                while connections:
                    await asyncio.sleep(0.01)

    asyncio.run(cancel_ever_later())


def test_a_sync_client_works_inside_an_event_loop():
    async def notebook_cell(address):
        with HTTPClient(address) as client:
            return client.query("p"), [chunk.text for chunk in client.generate_stream("p")]

    with scripted(HELLO, stream([event(generation("streamed")), DONE])) as server:
        assert asyncio.run(notebook_cell(server.address)) == ("hello", ["streamed"])


def test_both_clients_have_the_same_surface():
    names, async_names = ({name for name in dir(kind) if name[0] != "_"} for kind in (HTTPClient, AsyncHTTPClient))
    assert names ^ async_names == {"close", "aclose"}
    assert not any(inspect.iscoroutinefunction(getattr(HTTPClient, name)) for name in names)
    assert openllm_client.__all__ == [
        "AsyncGrpcClient",
        "AsyncHTTPClient",
        "AuthenticationError",
        "GrpcClient",
        "HTTPClient",
        "ServerConnectionError",
        "ServerTimeoutError",
    ]


def test_a_client_loads_nothing_heavy():
    code = "import sys, openllm_client; openllm_client.HTTPClient(); print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert "httpx" in loaded
    assert not {"torch", "transformers", "numba", "numpy", "bentoml", "openllm"} & set(loaded)
