"""A route as a dialect declares it, and the ASGI endpoint that runs it."""

import asyncio
import contextlib
import itertools
from collections.abc import AsyncGenerator, Awaitable, Callable, Sequence
from functools import cached_property
from typing import Any

import attrs
from pydantic import TypeAdapter
from pydantic_core import to_json
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from openllm.server.access import record_of
from openllm.server.catalog.catalog import Catalog
from openllm.server.errors import OPENAI_ERRORS, ErrorStyle, Failure, describe
from openllm.server.exchange import Exchange
from openllm.server.http.body import BODY_METHODS, read_json, validate
from openllm.server.http.sse import EventWriter
from openllm.server.http.watch import STALL_SECONDS, watch

GET = ("GET",)
LAST_WORDS_SECONDS = 1.0


@attrs.frozen
class Route:
    """A handler takes an `Exchange` and the checked body. It returns JSON data, `sse.Events` or a `Response`.

    Its docstring describes it in /docs.json.
    """

    path: str
    handler: Callable[[Exchange, Any], Awaitable[object]]
    methods: tuple[str, ...] = ("POST",)
    body: Any = None
    """The type of the JSON body or, for a GET, of the path's parameters."""
    headers: tuple[str, ...] = ()
    """Those that a GET's handler needs, and is given beside the path's parameters."""
    reply: Any = None
    """The type of a plain reply; `str` stands for plain text."""
    event: Any = None
    """The type of a streamed reply's events."""
    errors: ErrorStyle = OPENAI_ERRORS
    takes_images: bool = False
    """Whether its body may be larger than others, by its images."""
    public: bool = False
    """Whether it answers without an API key. Only a path without parameters can."""
    public_paths: tuple[str, ...] = ()
    """For a path with parameters, the exact paths that answer without a key."""


def error_style(routes: Sequence[Route], path: str) -> ErrorStyle:
    """For a request that reaches no handler: that of the route at this path or above it, else of one beside it."""
    folder = "/".join(path.split("/", 2)[:2]) + "/"
    above = (route for route in routes if f"{path}/".startswith(f"{route.path}/"))
    beside = (route for route in routes if route.path.startswith(folder))
    return next((route.errors for route in itertools.chain(above, beside)), OPENAI_ERRORS)


class Endpoint:
    """Reads, runs the handler under watch, and answers. However that ends, the exchange's work ends with it."""

    def __init__(self, route: Route, catalog: Callable[[], Catalog]) -> None:
        self._route = route
        self._catalog = catalog

    @cached_property
    def _body_type(self) -> TypeAdapter[Any]:
        return TypeAdapter(self._route.body)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        record = record_of(scope)
        writer, exchange = EventWriter(send, self._route.errors.stream_format), None
        try:
            body = await self._read(Request(scope, receive))
            exchange = Exchange(self._catalog(), record, getattr(body, "cache_salt", None))
            async with exchange, watch(receive, writer, exchange.catalog.timeout):
                reply = await self._route.handler(exchange, body)
                if isinstance(reply, AsyncGenerator):
                    writer.idle_events = exchange.idle_events
                    await _stream(reply, writer)
        except Exception as error:
            record.failure = exchange.describe(error) if exchange else describe(error, record.id)
            reply = self._route.errors.response(record.failure)
        if writer.started:
            await self._end_stream(writer, exchange, record.failure)
        elif isinstance(reply, Response):
            await reply(scope, receive, send)
        else:
            await Response(to_json(reply, inf_nan_mode="null"), media_type="application/json")(scope, receive, send)

    async def _read(self, request: Request) -> object:
        adapter = None if self._route.body is None else self._body_type
        if request.method in BODY_METHODS:
            return await read_json(request, adapter, self._catalog().image_room if self._route.takes_images else 0)
        headers = {name: request.headers.get(name) for name in self._route.headers}
        return None if adapter is None else validate(adapter, request.path_params | headers)

    async def _end_stream(self, writer: EventWriter, exchange: Exchange | None, failure: Failure | None) -> None:
        tell = exchange.failure_events if exchange and exchange.failure_events else self._route.errors.event
        last = b"" if failure is None else tell(failure)
        # If the client does not read, the response is left unfinished, and the server drops the connection.
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(STALL_SECONDS if failure is None else LAST_WORDS_SECONDS):
                await writer.write(last, last=True)


async def _stream(events: AsyncGenerator[bytes, None], writer: EventWriter) -> None:
    async with contextlib.aclosing(events):
        await writer.start()
        async for data in events:
            await writer.write(data)
