"""The HTTP transports. They differ only in how they wait."""

import asyncio
import json
import time
import weakref
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, AsyncIterator, Mapping
from contextlib import AbstractAsyncContextManager, AsyncExitStack, aclosing, asynccontextmanager, closing
from typing import Any

import httpx

from openllm_client import images
from openllm_client.errors import ServerConnectionError
from openllm_client.http_errors import network_errors, read_error, refusal
from openllm_client.options import Options
from openllm_client.sse import EventParser
from openllm_client.transport import Operation, StreamOperation
from openllm_core.exceptions import OpenLLMException, ValidationError

_PATHS: Mapping[Operation, str] = {
    "generate": "/v1/generate",
    "chat": "/v1/chat/completions",
    "embed": "/v1/embeddings",
    "metadata": "/v1/metadata",
    "render_chat": "/v1/helpers/messages",
    "health": "/readyz",
    "models": "/v1/models",
    "tokenize": "/tokenize",
    "unload": "/v1/models/unload",
}
_STREAM_PATHS: Mapping[StreamOperation, str] = {
    "generate": "/v1/generate_stream",
    "chat": "/v1/chat/completions",
    "pull": "/v1/models/pull",
}
_TEXT_REPLIES: frozenset[Operation] = frozenset({"render_chat", "health"})

_CONNECT_TIMEOUT = 10.0
_NO_PROXY = dict.fromkeys(["all://localhost", "all://127.0.0.1", "all://[::1]"])
"""A proxy from the environment would look for the server on its own machine."""


class _HTTPTransport(ABC):
    _http: httpx.Client | httpx.AsyncClient

    def __init__(self, options: Options) -> None:
        self._options = options
        self.address = options.address

    @abstractmethod
    def _open(self, request: httpx.Request) -> AbstractAsyncContextManager[httpx.Response]: ...

    @abstractmethod
    def _read(self, response: httpx.Response) -> AsyncIterator[bytes]: ...

    async def call(self, operation: Operation, body: Any = None, timeout: float | None = None) -> Any:
        async with self._exchange(_PATHS[operation], body, timeout or self._options.timeout) as response:
            content = await self._read_all(response)
        return content.decode(errors="replace") if operation in _TEXT_REPLIES else self._parse(content)

    async def stream(self, operation: StreamOperation, body: Mapping[str, Any]) -> AsyncGenerator[Any, None]:
        parser, is_complete = EventParser(), False
        async with self._exchange(_STREAM_PATHS[operation], body, self._options.timeout) as response:
            # Reading on after [DONE], to the body's end, frees the connection for the next request.
            async for chunk in self._read(response):
                for data in parser.feed(chunk):
                    if data == b"[DONE]":
                        is_complete = True
                    else:
                        yield self._parse(data)
        if not is_complete:
            raise ServerConnectionError(f"The stream from {self.address} ended before the answer did.")

    @asynccontextmanager
    async def _exchange(self, path: str, body: Any, timeout: float) -> AsyncIterator[httpx.Response]:
        """A successful response whose body is still to be read."""
        request = self._build_request(path, body, timeout)
        async with AsyncExitStack() as stack:
            with network_errors(self.address, timeout, has_begun=False):
                response = await stack.enter_async_context(self._open(request))
            with network_errors(self.address, timeout, has_begun=True):
                if not response.is_success:
                    raise refusal(response, await self._read_all(response))
                yield response

    def _build_request(self, path: str, body: Any, timeout: float) -> httpx.Request:
        if self._http.is_closed:
            raise OpenLLMException("This client is closed. Make a new one.")
        api_key = self._options.api_key
        if self._options.model and isinstance(body, Mapping) and not body.get("model"):
            body = {**body, "model": self._options.model}
        if isinstance(body, Mapping) and isinstance(messages := body.get("messages"), list | tuple):
            body = {**body, "messages": [*map(images.in_json, messages)]}
        try:
            return self._http.build_request(
                "GET" if body is None else "POST",
                path,
                json=body,
                headers={"Authorization": f"Bearer {api_key}"} if api_key else None,
                timeout=httpx.Timeout(timeout, connect=min(timeout, _CONNECT_TIMEOUT)),
            )
        except (TypeError, ValueError) as error:
            raise ValidationError(f"The request cannot be sent as JSON: {error}.") from error

    async def _read_all(self, response: httpx.Response) -> bytes:
        return b"".join([chunk async for chunk in self._read(response)])

    def _parse(self, content: bytes) -> Any:
        try:
            reply = json.loads(content)
        except ValueError as error:
            raise OpenLLMException(f"{self.address} did not answer in JSON. Is it an OpenLLM server?") from error
        if isinstance(reply, dict) and reply.get("error"):
            raise read_error(reply["error"])
        return reply


class BlockingHTTPTransport(_HTTPTransport):
    _http: httpx.Client

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self._http = httpx.Client(
            base_url=options.url.geturl(), mounts=_NO_PROXY, limits=httpx.Limits(max_connections=None)
        )
        weakref.finalize(self, self._http.close)

    @asynccontextmanager
    async def _open(self, request: httpx.Request) -> AsyncIterator[httpx.Response]:
        with closing(self._http.send(request, stream=True)) as response:
            yield response

    async def _read(self, response: httpx.Response) -> AsyncIterator[bytes]:
        for chunk in response.iter_bytes():
            yield chunk

    async def sleep(self, seconds: float) -> None:
        time.sleep(seconds)

    async def aclose(self) -> None:
        self._http.close()


class AsyncHTTPTransport(_HTTPTransport):
    """Each request has a connection pool of its own.

    An idle connection belongs to one event loop, so with none kept the client outlives `asyncio.run`. And a shared
    pool holds on to the socket of a request that is cancelled just as it connects or closes.
    """

    _http: httpx.AsyncClient

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self._tls = httpx.create_ssl_context()
        self._http = self._new_pool()
        self._pools: set[httpx.AsyncClient] = set()

    def _new_pool(self) -> httpx.AsyncClient:
        return httpx.AsyncClient(base_url=self._options.url.geturl(), mounts=_NO_PROXY, verify=self._tls)

    @asynccontextmanager
    async def _open(self, request: httpx.Request) -> AsyncIterator[httpx.Response]:
        async with self._new_pool() as pool:
            self._pools.add(pool)
            try:
                async with aclosing(await pool.send(request, stream=True)) as response:
                    yield response
            finally:
                self._pools.remove(pool)

    def _read(self, response: httpx.Response) -> AsyncIterator[bytes]:
        return response.aiter_bytes()

    async def sleep(self, seconds: float) -> None:
        await asyncio.sleep(seconds)

    async def aclose(self) -> None:
        for pool in [self._http, *self._pools]:
            await pool.aclose()
