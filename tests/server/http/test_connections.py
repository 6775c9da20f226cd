"""Every part of a connection is bounded. uvicorn runs here in the test's own loop, on an application with no model."""

import asyncio
import contextlib
import inspect
import socket
import ssl

import pytest
import trustme
import uvicorn
import uvloop
from starlette.requests import Request
from starlette.responses import Response
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from openllm.server import connections, limits
from openllm.server.errors import OPENAI_ERRORS, Failure
from openllm.server.http.body import read_body
from openllm.server.http.protocol import BoundedHttpProtocol, BoundedServer

GET = b"GET / HTTP/1.1\r\n\r\n"
WAIT = b"GET /wait HTTP/1.1\r\n\r\n"
CHUNKED = b"POST %b HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n"
SIZED = b"POST %b HTTP/1.1\r\nContent-Length: %d\r\n\r\n"
LARGE = bytes(range(256)) * 2**17


class Site:
    """It answers with the size of the body. `/refuse` reads none, and `/wait` waits for `go` or for a hang-up."""

    def __init__(self):
        self.go, self.waits, self.hung_up = asyncio.Event(), asyncio.Event(), asyncio.Event()
        self.num_requests = 0
        self.headers = self.address = self.state = self.tls = None
        self.writers = []

    async def __call__(self, scope, receive, send):
        self.num_requests += 1
        self.headers, path = scope["headers"], scope["path"]
        try:
            size = 0 if path == "/refuse" else len(await read_body(Request(scope, receive)))
            reply = Response(LARGE if path == "/large" else f"<{size}>", 401 if path == "/refuse" else 200)
        except Failure as failure:
            reply = OPENAI_ERRORS.response(failure)
        if path == "/wait":
            self.waits.set()
            watcher = asyncio.create_task(self._watch(receive))
            await self.go.wait()
            watcher.cancel()
        await reply(scope, receive, send)

    async def _watch(self, receive):
        while (await receive())["type"] != "http.disconnect":
            pass
        self.hung_up.set()

    async def send(self, data, *, plain=False):
        reader, writer = await asyncio.open_connection(*self.address, ssl=None if plain else self.tls)
        self.writers.append(writer)
        writer.write(data)
        return reader, writer

    async def ask(self, data):
        reader, _ = await self.send(data)
        return await reader.readuntil(b">")


async def rest_of(reader):
    """All that comes until the server ends the connection."""
    received = bytearray()
    with contextlib.suppress(ConnectionError):
        while data := await reader.read(2**20):
            received += data
    return received


async def until(condition):
    while not condition():
        await asyncio.sleep(0.01)


@pytest.fixture(params=["plain"])
def run(request, tmp_path, monkeypatch):
    """Runs a coroutine function on a `Site`. No clock runs out unless the test shortens it."""
    monkeypatch.setattr("gc.freeze", lambda: None)
    monkeypatch.setattr(connections, "SECONDS_FOR", dict.fromkeys(connections.SECONDS_FOR, 1000))
    site, options = Site(), {}
    if request.param == "tls":
        authority, site.tls = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        authority.configure_trust(site.tls)
        authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(tmp_path / "cert.pem")
        options["ssl_certfile"] = tmp_path / "cert.pem"

    async def serve(scenario):
        server = BoundedServer(uvicorn.Config(site, lifespan="off", log_config=None, timeout_keep_alive=999, **options))
        with socket.create_server(("127.0.0.1", 0)) as listener:
            site.address, site.state = listener.getsockname(), server.server_state
            serving = asyncio.create_task(server.serve([listener]))
            try:
                await asyncio.wait_for(scenario(site), 60)
            finally:
                site.go.set()
                for writer in site.writers:
                    writer.transport.abort()
                server.should_exit = True
                await serving

    return lambda scenario: uvloop.run(serve(scenario))


with_and_without_tls = pytest.mark.parametrize("run", ["plain", "tls"], indirect=True)


def test_uvicorn_is_as_we_lean_on_it():
    """What our overrides do is held by the tests below. This fails if one of them is no longer an override."""
    for name, ours in vars(BoundedHttpProtocol).items():
        if not name.startswith("_"):
            theirs = getattr(HttpToolsProtocol, name)
            assert list(inspect.signature(ours).parameters) == list(inspect.signature(theirs).parameters)


def test_pipelined_requests_are_answered_in_order(run):
    async def scenario(site):
        requests = b"".join(SIZED % (b"/", size) + b"a" * size for size in range(limits.MAX_PIPELINED))
        reader, writer = await site.send(requests)
        for size in range(limits.MAX_PIPELINED):
            assert (await reader.readuntil(b">")).endswith(b"<%d>" % size)
        writer.write(GET)
        assert b"close" not in await reader.readuntil(b"<0>")

    run(scenario)


def test_a_longer_pipeline_is_told_that_the_connection_ends(run):
    async def scenario(site):
        reader, _ = await site.send(GET * 1000)
        *earlier, last, rest = (await rest_of(reader)).split(b"<0>")
        assert (len(earlier) + 1, site.num_requests, rest) == (limits.MAX_PIPELINED, limits.MAX_PIPELINED, b"")
        assert b"connection: close" in last

    run(scenario)


@pytest.mark.parametrize("behind", [b"nonsense\r\n", SIZED % (b"/", 2**18) + bytes(2**18)], ids=["bad", "large"])
def test_what_cannot_wait_behind_a_request_leaves_its_reply_whole(run, behind):
    async def scenario(site):
        reader, _ = await site.send(WAIT + behind)
        await site.waits.wait()
        (protocol,) = site.state.connections
        await until(lambda: protocol.flow.resume_reading() or protocol._is_deaf)
        site.go.set()
        reply = await rest_of(reader)
        assert reply.startswith(b"HTTP/1.1 200") and reply.endswith(b"<0>") and site.num_requests == 1

    run(scenario)


def test_a_pipelined_request_does_not_hide_a_hang_up(run):
    async def scenario(site):
        _, writer = await site.send(WAIT + GET)
        await site.waits.wait()
        writer.close()
        await site.hung_up.wait()

    run(scenario)


OVER = limits.MAX_HEAD_BYTES + 1
ENDLESS = {
    "line": b"GET /".ljust(OVER, b"a"),
    "blank lines": b"\r\n" * OVER,
    "header": b"GET / HTTP/1.1\r\nCookie: ".ljust(OVER, b"a") + b"\r\n\r\n",
    "headers": b"GET / HTTP/1.1\r\n" + b"a:\r\n" * (limits.MAX_HEADERS + 1) + b"\r\n",
    "extension": CHUNKED % b"/" + b"1;" + b"a" * 2 * OVER,
    "trailer": CHUNKED % b"/" + b"0\r\na: " + b"a" * 2 * OVER,
    "trailers": CHUNKED % b"/" + b"0\r\n" + b"a:\r\n" * (limits.MAX_HEADERS + 1),
    "chunks": CHUNKED % b"/" + b"1\r\na\r\n" * (limits.MAX_CHUNKS + 1),
}


@pytest.mark.parametrize("part", ENDLESS)
def test_each_part_of_a_request_has_a_cap(run, part):
    async def scenario(site):
        with socket.create_connection(site.address) as client:  # A stream would lose the reply to a reset.
            client.setblocking(False)
            with contextlib.suppress(ConnectionError):
                await asyncio.get_running_loop().sock_sendall(client, ENDLESS[part])
            reply = await asyncio.get_running_loop().sock_recv(client, 1000)
        assert reply.startswith(b"HTTP/1.1 400") and b"over this server's limit" in reply

    run(scenario)


def test_a_request_within_the_caps_passes_and_its_trailers_are_no_headers(run):
    async def scenario(site):
        head = b"GET / HTTP/1.1\r\nCookie: ".ljust(limits.MAX_HEAD_BYTES - 4, b"a") + b"\r\n\r\n"
        assert (await site.ask(head)).endswith(b"<0>")
        chunks = (b"400;name=value\r\n" + bytes(1024) + b"\r\n") * 8192 + b"0\r\nX-Late: 1\r\n\r\n"
        assert (await site.ask(CHUNKED % b"/" + chunks)).endswith(b"<%d>" % limits.MAX_BODY_BYTES)
        assert site.headers == [(b"transfer-encoding", b"chunked")]

    run(scenario)


def test_a_refused_body_is_thrown_away_up_to_a_cap(run):
    async def scenario(site):
        reader, writer = await site.send(SIZED % (b"/refuse", len(LARGE)) + LARGE + SIZED % (b"/refuse", 2**40))
        for _ in range(2):
            assert (await reader.readuntil(b">")).startswith(b"HTTP/1.1 401")
        with pytest.raises(ConnectionError):
            for _ in range(2 * limits.MAX_DISCARDED_BYTES // len(LARGE)):
                writer.write(LARGE)
                await writer.drain()

    run(scenario)


@with_and_without_tls
@pytest.mark.parametrize(
    ("wait", "start", "trickle"),
    [
        ("head", b"", b""),
        ("head", GET + b"GET / HTTP/1.1\r\nCookie: ", b"a"),
        ("body", SIZED % (b"/refuse", 10**6), b"a"),
        ("body", CHUNKED % b"/refuse" + b"0\r\nTrailer: ", b"a"),
        ("next request", GET, b"\r\n"),
        ("reader", b"GET /large HTTP/1.1\r\n\r\n", b""),
    ],
)
def test_each_wait_for_a_client_ends(run, wait, start, trickle):
    async def scenario(site):
        connections.SECONDS_FOR[wait] = 0.3
        _, writer = await site.send(start)
        await until(lambda: site.state.connections)
        while site.state.connections:
            if not writer.is_closing():
                writer.write(trickle)
            await asyncio.sleep(0.02)

    run(scenario)


@pytest.mark.parametrize("run", ["tls"], indirect=True)
def test_a_handshake_has_a_clock(run):
    async def scenario(site):
        connections.SECONDS_FOR["head"] = 0.1
        reader, _ = await site.send(b"\x16\x03", plain=True)
        await asyncio.wait_for(rest_of(reader), 30)  # The event loop's own is 60 s.

    run(scenario)


@with_and_without_tls
def test_a_long_reply_arrives_whole(run):
    async def scenario(site):
        reader, _ = await site.send(b"GET /large HTTP/1.1\r\nConnection: close\r\n\r\n")
        assert (await rest_of(reader)).partition(b"\r\n\r\n")[2] == LARGE

    run(scenario)


@with_and_without_tls
@pytest.mark.parametrize("start", [b"", b"\x16", SIZED % (b"/", 10)], ids=["silent", "begun", "no body"])
def test_the_longest_waiting_makes_room_and_a_running_request_stays(run, monkeypatch, start):
    monkeypatch.setattr(connections, "room_for_connections", lambda files_each: 8)

    async def scenario(site):
        running, _ = await site.send(WAIT)
        await site.waits.wait()
        begun = start if site.tls or len(start) != 1 else b"G"
        held = [(await site.send(begun, plain=len(start) < 2))[0] for _ in range(20)]
        assert (await site.ask(GET)).endswith(b"<0>")
        await rest_of(held[0])
        assert not held[-1].at_eof()
        site.go.set()
        await running.readuntil(b"<0>")

    run(scenario)


def test_bodies_share_a_budget_and_the_oldest_unfinished_gives_way(run, monkeypatch):
    size = 2**20
    monkeypatch.setattr(limits, "MAX_HELD_BYTES", size * 3 // 2)

    async def scenario(site):
        unfinished, _ = await site.send(SIZED % (b"/", size + 1) + bytes(size))
        await until(lambda: [each for each in site.state.connections if each._num_body_bytes > size // 2])
        running, _ = await site.send(SIZED % (b"/wait", size) + bytes(size))
        assert (await unfinished.readuntil(b"overloaded")).startswith(b"HTTP/1.1 429")
        await site.waits.wait()
        refused, _ = await site.send(SIZED % (b"/", size) + bytes(size))
        assert b"retry-after" in await refused.readuntil(b"overloaded")
        assert (await site.ask(SIZED % (b"/", 2) + b"{}")).endswith(b"<2>")
        site.go.set()
        await running.readuntil(b"<%d>" % size)
        assert (await site.ask(SIZED % (b"/", size) + bytes(size))).endswith(b"<%d>" % size)

    run(scenario)
