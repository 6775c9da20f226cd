"""Talking to a server below any client: raw events, strict shapes, and connections that misbehave."""

import json
import socket
from urllib.parse import urlsplit

from openai.types import ErrorObject

from tests.support.server import PATIENCE, eventually

KEY = "first-key"
HELLO = [{"role": "user", "content": "Hello"}]
ENDLESS = {"prompt": "Once upon a time", "max_tokens": 8000, "ignore_eos": True}


def strictly(model, data):
    """Parse with one of the `openai` package's types. Its client checks nothing, so tests must."""
    return model.model_validate_json(json.dumps(data), strict=True)


def events(response):
    """The JSON of each event of a whole, successful stream."""
    assert response.status_code == 200, response.text
    assert response.headers["content-type"].startswith("text/event-stream")
    *blocks, done, rest = [block for block in response.text.split("\n\n") if not block.startswith(":")]
    assert (done, rest) == ("data: [DONE]", "")
    assert all(block.startswith("data: ") for block in blocks)
    return [json.loads(block.removeprefix("data: ")) for block in blocks]


def refusal(response, status=400):
    """The error of a reply that must have this status and OpenAI's shape."""
    assert response.status_code == status, response.text
    assert response.headers["content-type"] == "application/json"
    error = response.json()["error"]
    assert error.keys() == {"message", "type", "param", "code"}
    assert "\n" not in error["message"]
    return strictly(ErrorObject, error)


def json_lines(response):
    """The values of a stream of Ollama's. Its clients fail at any line that is not JSON."""
    assert response.status_code == 200, response.text
    assert response.headers["content-type"] == "application/x-ndjson"
    assert response.text.endswith("\n")
    return [json.loads(line) for line in response.text.splitlines()]


def ollama_refusal(response, status=400):
    """The message of a reply that must have this status and Ollama's shape."""
    assert response.status_code == status, response.text
    [(key, message)] = response.json().items()
    assert (key, type(message)) == ("error", str)
    return message


def connect(server):
    address = urlsplit(server.address)
    return socket.create_connection((address.hostname, address.port), timeout=PATIENCE)


def send(server, path, body):
    """Post, and return the open connection with nothing read from it."""
    content = json.dumps(body).encode()
    head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {KEY}\r\nContent-Length: {len(content)}"
    connection = connect(server)
    connection.sendall(f"{head}\r\n\r\n".encode() + content)
    return connection


def read_until(connection, marker):
    received = b""
    while marker not in received:
        chunk = connection.recv(65536)
        assert chunk, f"the connection closed after {received[-300:]!r}"
        received += chunk
    return received


def wait_for_load(server, running=0, waiting=0):
    load = ("openllm_requests_running", "openllm_requests_waiting")
    eventually(lambda: tuple(map(server.metric, load)) == (running, waiting))
    if not running:
        eventually(lambda: server.metric("openllm_kv_blocks_used") == 0)


def check_hang_up(server, path, body):
    """Leave an endless request once it runs. It must be counted, stop early and free its blocks."""
    num_hang_ups = server.metric("openllm_errors_total", code="client_hung_up")
    num_tokens = server.metric("openllm_completion_tokens_total")
    with send(server, path, body):
        eventually(lambda: server.metric("openllm_kv_blocks_used"))
    wait_for_load(server)
    assert server.metric("openllm_errors_total", code="client_hung_up") == num_hang_ups + 1
    assert server.metric("openllm_completion_tokens_total") - num_tokens < 2000
