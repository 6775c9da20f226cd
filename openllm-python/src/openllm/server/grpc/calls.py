"""Run a call: read its request, run its method under watch, and answer. However it ends, its work ends with it."""

import asyncio
import contextlib
import functools
import time
import uuid
from collections.abc import AsyncGenerator, AsyncIterator
from typing import Any

import grpc
from google.protobuf.descriptor import MethodDescriptor
from google.protobuf.message import Message

from openllm.server.access import Record
from openllm.server.catalog.catalog import Catalog
from openllm.server.errors import Failure
from openllm.server.exchange import Exchange
from openllm.server.grpc.gate import CALLER
from openllm.server.grpc.health import Health
from openllm.server.grpc.methods import METHODS
from openllm.server.grpc.parsing import parse
from openllm.server.grpc.status import Context, conclude
from openllm.server.http import body, watch
from openllm_client.proto import SERVICE
from openllm_core.exceptions import ValidationError

_CLOCK_SLACK_SECONDS = 0.1
"""A client whose deadline passes cancels a moment before our copy of that deadline does."""


class Calls:
    def __init__(self, catalog: Catalog, health: Health) -> None:
        self._catalog = catalog
        self._health = health
        self._running: set[asyncio.Task[Any]] = set()

    def handler(self) -> grpc.GenericRpcHandler:
        # On the wire every kind of call is a pair of streams. Taken as such, the reading is ours to time and to log.
        handlers: dict[str, grpc.RpcMethodHandler[bytes, bytes]] = {
            method.name: grpc.stream_stream_rpc_method_handler(functools.partial(self._handle, method))
            for method in SERVICE.methods
        }
        return grpc.method_handlers_generic_handler(SERVICE.full_name, handlers)

    async def wait_until_idle(self) -> None:
        while self._running:
            await asyncio.wait(self._running)

    async def _handle(self, method: MethodDescriptor, requests: object, context: Context) -> None:
        record, start = Record(uuid.uuid4().hex, CALLER.get(), status=200), time.monotonic()
        exchange = Exchange(self._catalog, record)
        work = asyncio.create_task(self._run(method, context, exchange))
        self._running.add(work)
        work.add_done_callback(self._running.discard)
        try:
            await work
        except asyncio.CancelledError:
            record.failure = _why_cancelled(context)
            raise
        except Exception as error:
            record.failure = _why_cancelled(context) if context.cancelled() else exchange.describe(error)
            await self._health.refresh()
        finally:
            conclude(context, f"/{SERVICE.full_name}/{method.name}", record, time.monotonic() - start)

    async def _run(self, method: MethodDescriptor, context: Context, exchange: Exchange) -> None:
        request = await _read(method, context)
        timeout = self._catalog.timeout
        async with exchange, _within(timeout, watch.timed_out(timeout)):
            await exchange.use(None, None)  # No call names a model, as this server has only one.
            reply = await METHODS[method.name](exchange, request)
            if isinstance(reply, AsyncGenerator):
                async with contextlib.aclosing(reply):
                    async for message in reply:
                        await _write(context, message)
            else:
                await _write(context, reply)


async def _read(method: MethodDescriptor, context: Context) -> Message:
    async with _within(body.READ_SECONDS, body.late_body()):
        data = await context.read()
    if not isinstance(data, bytes):
        raise ValidationError(f"The call has no message: send one {method.input_type.full_name}.")
    async with body.turn_for(data):
        return parse(data, method.input_type)


async def _write(context: Context, message: Message) -> None:
    try:
        async with asyncio.timeout(watch.STALL_SECONDS):
            await context.write(message.SerializeToString())
    except TimeoutError:
        raise watch.stalled() from None
    except grpc.aio.InternalError:  # The write saw the client leave before the call did.
        raise _why_cancelled(context) from None


@contextlib.asynccontextmanager
async def _within(seconds: float, failure: Failure) -> AsyncIterator[None]:
    try:
        async with asyncio.timeout(seconds) as deadline:
            yield
    except TimeoutError:
        if not deadline.expired():
            raise
        raise failure from None


def _why_cancelled(context: Context) -> Failure:
    seconds_left = context.time_remaining()
    if seconds_left is not None and seconds_left < _CLOCK_SLACK_SECONDS:
        return Failure(watch.HUNG_UP, "deadline_exceeded", "The client's deadline passed.")
    return watch.hung_up()
