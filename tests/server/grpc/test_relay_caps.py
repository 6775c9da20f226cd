"""What a connection may hold. The relay runs here, with little room, before a grpcio server that reads and waits."""

import asyncio
import contextlib
import socket
import tempfile
from pathlib import Path

import grpc
import pytest
from grpc_health.v1 import health, health_pb2, health_pb2_grpc

from openllm.server import connections
from openllm.server.grpc import frames
from openllm.server.grpc.relay import Relay
from openllm.server.keys import ApiKeys

KEY = [("x-api-key", "key")]
WATCH, ECHO = "/grpc.health.v1.Health/Watch", "/test/Echo"
OPENING = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\x04\0\0\0\0\0"
HALF_A_HEAD = frames.Frame(10, frames.HEADERS, frames.END_HEADERS, 1).encode()


def call_of(path, stream=1, metadata=()):
    fields = {":method": "POST", ":scheme": "http", ":path": path, ":authority": "localhost", "te": "trailers"}
    return frames.header_frame(
        frames.HEADERS, 0, stream, fields | {"content-type": "application/grpc", **dict(metadata)}
    )


def unfinished(stream, size):
    return frames.Frame(size, frames.DATA, 0, stream).encode() + (b"\0" + (2**20).to_bytes(4)).ljust(size, b"\0")


async def echo(message, context):
    return message


class Served:
    def __init__(self, address, stack):
        self.address, self.stack = address, stack

    async def send(self, data):
        """Return once the relay has read it. Of half a head there is no sign but gRPC's own opening."""
        reader, writer = await asyncio.open_connection(*self.address)
        self.stack.callback(writer.close)
        writer.write(OPENING + data)
        await read_until(reader, lambda frame: frame.kind == 4 and (frame.flags or data == HALF_A_HEAD))
        return reader

    def channel(self):
        channel = grpc.aio.insecure_channel("{}:{}".format(*self.address), [("grpc.enable_http_proxy", 0)])
        self.stack.push_async_callback(channel.close)
        return channel


async def read_until(reader, wanted):
    while True:
        frame = await frames.Frame.read(reader)
        await reader.readexactly(frame.size)
        if wanted(frame):
            return frame


def run(check):
    async def main(path, listener):
        server = grpc.aio.server(
            handlers=[grpc.method_handlers_generic_handler("test", {"Echo": grpc.unary_unary_rpc_method_handler(echo)})]
        )
        health_pb2_grpc.add_HealthServicer_to_server(health.aio.HealthServicer(), server)
        server.add_insecure_port(f"unix:{path}")
        await server.start()
        async with contextlib.AsyncExitStack() as stack, asyncio.timeout(20):
            stack.push_async_callback(server.stop, None)
            stack.callback(asyncio.create_task(Relay(path, None, ApiKeys(["key"])).accept(listener)).cancel)
            await check(Served(listener.getsockname(), stack))

    with tempfile.TemporaryDirectory() as folder, socket.create_server(("127.0.0.1", 0)) as listener:
        asyncio.run(main(Path(folder, "grpc"), listener))


@pytest.mark.parametrize(
    "held",
    [HALF_A_HEAD, call_of(WATCH), call_of(WATCH, metadata=KEY), call_of(ECHO)],
    ids=["head", "watch", "keyed watch", "no key"],
)
def test_connections_without_work_make_room(monkeypatch, held):
    monkeypatch.setattr(connections, "room_for_connections", lambda _: 2)

    async def check(served):
        for _ in range(2):
            await served.send(held)
        assert await served.channel().unary_unary(ECHO)(b"hello", metadata=KEY) == b"hello"

    run(check)


def test_half_a_head_times_out_and_a_watcher_does_not(monkeypatch):
    monkeypatch.setitem(connections.SECONDS_FOR, "head", 1)
    monkeypatch.setitem(connections.SECONDS_FOR, "next request", 1)

    async def check(served):
        watch = health_pb2_grpc.HealthStub(served.channel()).Watch(health_pb2.HealthCheckRequest())
        await watch.read()
        for _ in range(2):
            await (await served.send(HALF_A_HEAD)).read()
        assert not watch.done()

    run(check)


def test_a_call_without_a_key_may_send_little():
    async def check(served):
        stub = health_pb2_grpc.HealthStub(served.channel())
        for _ in range(3):
            with pytest.raises(grpc.aio.AioRpcError, match="without a key") as caught:
                await stub.Check(health_pb2.HealthCheckRequest(service="x" * 2**21))
            assert caught.value.code() == grpc.StatusCode.RESOURCE_EXHAUSTED
        assert (await stub.Check(health_pb2.HealthCheckRequest())).status == health_pb2.HealthCheckResponse.SERVING

    run(check)


def test_unfinished_messages_give_way_and_answered_ones_count_no_more(monkeypatch):
    monkeypatch.setattr("openllm.server.limits.MAX_HELD_BYTES", 200_000)
    monkeypatch.setattr("openllm.server.grpc.relay.SMALL_BODY_BYTES", 20_000)

    async def check(served):
        holder = await served.send(b"".join(call_of(ECHO, each, KEY) + unfinished(each, 15_000) for each in (1, 3, 5)))
        method = served.channel().unary_unary(ECHO)
        for _ in range(3):
            assert await method(b"x" * 180_000, metadata=KEY) == b"x" * 180_000
        assert (await read_until(holder, lambda frame: frame.kind == frames.RST_STREAM)).stream == 3
        with pytest.raises(grpc.aio.AioRpcError, match="limit of 200000 bytes"):
            await method(b"x" * 300_000, metadata=KEY)

    run(check)
