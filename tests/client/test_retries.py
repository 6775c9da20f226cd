import time
from email.utils import formatdate

import pytest

from openllm_client import AuthenticationError, ServerConnectionError, ServerTimeoutError
from openllm_core.exceptions import (
    ContextLengthError,
    GenerationError,
    NotFoundError,
    OpenLLMException,
    OverloadedError,
    UnsupportedError,
    ValidationError,
)
from tests.support.scripted_server import (
    DONE,
    closed_port,
    drop,
    error,
    event,
    generation,
    reply,
    scripted,
    stall,
    stream,
)

HELLO = reply(generation("hello"))


@pytest.mark.parametrize("failure", [error(408), error(429), error(503), reply(b"<html>busy</html>", 503), drop])
def test_a_passing_failure_is_retried(connect, sleeps, failure):
    with scripted(failure, HELLO, failure, stream([event(generation("streamed")), DONE])) as server:
        client = connect(server.address)
        assert client.query("p") == "hello"
        assert [chunk.text for chunk in client.generate_stream("p")] == ["streamed"]
    assert len(sleeps) == 2


def test_waits_double_up_to_a_cap_and_the_last_error_is_raised(connect, sleeps):
    with scripted(error(429, "The queue is full.")) as server, pytest.raises(OverloadedError, match="queue is full"):
        connect(server.address, max_retries=6).query("p")
    assert len(server.requests) == 7
    for waited, longest in zip(sleeps, [0.5, 1, 2, 4, 8, 8], strict=True):
        assert 0.75 * longest <= waited <= longest


@pytest.mark.parametrize(("arguments", "num_retries"), [({}, 2), ({"max_retries": 0}, 0)])
def test_a_refused_connection_is_retried_and_then_explained(connect, sleeps, arguments, num_retries):
    with closed_port() as port, pytest.raises(ServerConnectionError, match=f"127.0.0.1:{port}.*openllm start"):
        connect(f"127.0.0.1:{port}", **arguments).query("p")
    assert len(sleeps) == num_retries


@pytest.mark.parametrize(
    ("header", "least", "most"),
    [("7", 7, 7), ("0", 0, 0), ("-1", 0, 0), ("soon", 0.375, 0.5), (300, 200, 300), (-300, 0, 0)],
)
def test_retry_after_is_obeyed(connect, sleeps, header, least, most):
    value = header if isinstance(header, str) else formatdate(time.time() + header, usegmt=True)
    with scripted(error(503, headers={"Retry-After": value}), HELLO) as server:
        assert connect(server.address).query("p") == "hello"
    assert least <= sleeps[0] <= most


def test_a_wait_longer_than_the_timeout_is_not_begun(connect, sleeps):
    with scripted(error(429, headers={"Retry-After": "61"}), HELLO) as server, pytest.raises(OverloadedError):
        connect(server.address, 60).query("p")
    assert sleeps == []


def test_a_read_that_timed_out_is_not_replayed(connect, sleeps):
    with scripted(stall, HELLO) as server, pytest.raises(ServerTimeoutError, match="Raise the timeout"):
        connect(server.address, 1).query("p")
    assert sleeps == []


def test_a_stream_is_not_replayed_once_its_headers_have_come(connect, sleeps):
    with scripted(stream([], then=drop)) as server, pytest.raises(ServerConnectionError):
        list(connect(server.address).generate_stream("p"))
    assert len(server.requests) == 1


@pytest.mark.parametrize(
    ("status", "code", "expected"),
    [
        (400, None, ValidationError),
        (400, "context_length_exceeded", ContextLengthError),
        (400, "unsupported_parameter", UnsupportedError),
        (401, "invalid_api_key", AuthenticationError),
        (404, "model_not_found", NotFoundError),
        (413, None, ValidationError),
        (418, None, OpenLLMException),
        (500, None, GenerationError),
        (504, None, ServerTimeoutError),
    ],
)
def test_other_errors_are_raised_at_once_with_the_servers_message(connect, status, code, expected):
    with scripted(error(status, "Its own words.", code=code, param="top_p")) as server:
        with pytest.raises(OpenLLMException) as raised:
            connect(server.address).query("p")
        assert len(server.requests) == 1
    assert (type(raised.value), str(raised.value)) == (expected, "Its own words.")
    assert getattr(raised.value, "param", None) == ("top_p" if issubclass(expected, ValidationError) else None)


@pytest.mark.parametrize("script", [reply(b"<html>\n</html>"), reply(b"<html>\n</html>", 404), reply({}), reply([1])])
def test_another_kind_of_server_is_called_that(connect, script):
    with scripted(script) as server, pytest.raises(OpenLLMException, match=r"^[^\n<]* an OpenLLM server\?$"):
        connect(server.address).query("p")


def test_health_is_one_probe(connect):
    with scripted(error(503), reply(b"\n")) as server:
        client = connect(server.address)
        assert (client.health(), client.health()) == (False, True)
    with closed_port() as port:
        assert connect(f"127.0.0.1:{port}").health() is False


def test_waiting_outlasts_the_retries(connect, sleeps):
    with scripted(drop, error(500), *[error(503)] * 3, reply(b"\n")) as server:
        connect(server.address).wait_until_server_ready()
    assert [request.path for request in server.requests] == ["/readyz"] * 6


def test_waiting_gives_up_with_the_reason(connect):
    with closed_port() as port, pytest.raises(ServerTimeoutError, match=r"not ready after 0\.3 s: Cannot connect"):
        connect(f"127.0.0.1:{port}").wait_until_server_ready(0.3)
