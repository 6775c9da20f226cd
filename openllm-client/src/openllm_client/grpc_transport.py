"""The gRPC transports. They differ only in how they wait."""

import asyncio
import os
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing, asynccontextmanager, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import grpc
from google.protobuf.message import DecodeError, Message
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse

from openllm_client import grpc_replies as replies
from openllm_client import grpc_requests as requests
from openllm_client.errors import ServerConnectionError
from openllm_client.grpc_errors import silence, translate
from openllm_client.options import Options
from openllm_client.proto import SERVICE
from openllm_client.proto import messages as pb
from openllm_client.transport import Operation, StreamOperation, TryAgain
from openllm_core.exceptions import OpenLLMException, ValidationError


class _Method(NamedTuple):
    path: str
    write: Callable[[Any], Message]
    reply_type: type[Message]
    read: Callable[[Any], Any]


_OURS = f"/{SERVICE.full_name}"
_METHODS: Mapping[Operation | StreamOperation, _Method] = {
    "generate": _Method(f"{_OURS}/Generate", requests.generate, pb.GenerateResponse, replies.generation),
    "chat": _Method(f"{_OURS}/Chat", requests.chat, pb.ChatResponse, replies.chat),
    "embed": _Method(f"{_OURS}/Embed", requests.embed, pb.EmbedResponse, replies.embeddings),
    "metadata": _Method(f"{_OURS}/Metadata", lambda _: pb.MetadataRequest(), pb.MetadataResponse, replies.metadata),
    "render_chat": _Method(f"{_OURS}/RenderChat", requests.conversation, pb.RenderChatResponse, replies.prompt),
    "health": _Method(
        "/grpc.health.v1.Health/Check", lambda _: HealthCheckRequest(), HealthCheckResponse, replies.health
    ),
}
_STREAM_PATHS: Mapping[StreamOperation, str] = {"generate": f"{_OURS}/GenerateStream", "chat": f"{_OURS}/ChatStream"}


class _GrpcTransport(ABC):
    def __init__(self, options: Options) -> None:
        url, self.address = options.url, options.address
        if url.path or url.username:
            raise ValidationError(f"A gRPC address has no path and no user: check {self.address}.", param="address")
        if options.model:
            raise ValidationError(
                "A gRPC server has one model, which calls do not name: leave out model.", param="model"
            )
        has_tls = url.scheme == "https"
        self._target = f"dns:///{url.netloc}" + ("" if url.port else ":443" if has_tls else ":80")
        self._credentials = grpc.ssl_channel_credentials(_trusted_authorities()) if has_tls else None
        self._channel_options = [
            ("grpc.max_receive_message_length", -1),
            # Or a new channel would inherit an old one's failure, and its wait before it tries again.
            ("grpc.use_local_subchannel_pool", 1),
            # A proxy from the environment would look for the server on its own machine.
            ("grpc.enable_http_proxy", int(url.hostname not in ("localhost", "127.0.0.1", "::1"))),
        ]
        self._metadata = (("authorization", f"Bearer {options.api_key}"),) if options.api_key else ()
        self._timeout = options.timeout
        self._is_closed = False

    @abstractmethod
    async def _ask(self, path: str, request: bytes, timeout: float) -> bytes: ...

    @abstractmethod
    def _listen(self, path: str, request: bytes) -> AsyncGenerator[bytes, None]:
        """Raise `TimeoutError` after a silence. A deadline would end a stream that is merely long."""

    async def call(self, operation: Operation, body: Any = None, timeout: float | None = None) -> Any:
        method, timeout = _METHODS[operation], timeout or self._timeout
        request = self._write(method, body)
        with self._translated_errors(timeout):
            return method.read(method.reply_type.FromString(await self._ask(method.path, request, timeout)))

    async def stream(self, operation: StreamOperation, body: Mapping[str, Any]) -> AsyncGenerator[Any, None]:
        method, first = _METHODS[operation], None
        request = self._write(method, body)
        try:
            with self._translated_errors(self._timeout):
                async with aclosing(self._listen(_STREAM_PATHS[operation], request)) as messages:
                    async for message in messages:
                        event = method.read(method.reply_type.FromString(message))
                        first = first or event
                        if "prompt" in event:  # It crosses the wire once, and every delta has it.
                            event["prompt"] = first["prompt"]
                        yield event
        except TryAgain as failure:
            if first is None:
                raise
            raise failure.error from failure.__cause__

    def _write(self, method: _Method, body: Any) -> bytes:
        if self._is_closed:
            raise OpenLLMException("This client is closed. Make a new one.")
        try:
            return method.write(body).SerializeToString()
        except ValidationError:
            raise
        except (TypeError, ValueError) as error:
            raise ValidationError(f"The request cannot be sent over gRPC: {error}.") from error

    @contextmanager
    def _translated_errors(self, timeout: float) -> Iterator[None]:
        try:
            yield
        except grpc.RpcError as error:
            raise translate(error, self.address, timeout) from error
        except TimeoutError as error:
            raise silence(self.address, timeout) from error
        except DecodeError as error:
            raise OpenLLMException(f"The reply of {self.address} cannot be read. Is it an OpenLLM server?") from error


class BlockingGrpcTransport(_GrpcTransport):
    """Each call in flight has a connection of its own, so that calls spread over a server's workers."""

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self._idle: deque[grpc.Channel] = deque()
        self._busy: set[grpc.Channel] = set()

    async def _ask(self, path: str, request: bytes, timeout: float) -> bytes:
        with self._channel() as channel:
            method: grpc.UnaryUnaryMultiCallable[bytes, bytes] = channel.unary_unary(path)
            return method(request, timeout=timeout, metadata=self._metadata)

    async def _listen(self, path: str, request: bytes) -> AsyncGenerator[bytes, None]:
        reader = ThreadPoolExecutor(1, "openllm-grpc-reader")  # A blocking read takes no timeout.
        try:
            with self._channel() as channel:
                method: grpc.UnaryStreamMultiCallable[bytes, bytes] = channel.unary_stream(path)
                call: Iterator[bytes] = method(request, metadata=self._metadata)
                while (message := reader.submit(next, call, None).result(self._timeout)) is not None:
                    yield message
        finally:
            reader.shutdown(wait=False)

    @contextmanager
    def _channel(self) -> Iterator[grpc.Channel]:
        """It is kept only if its call ends well. Closing it is what cancels the call."""
        try:
            channel = self._idle.pop()
        except IndexError:
            channel = self._connect()
        self._busy.add(channel)
        try:
            yield channel
        except BaseException:
            channel.close()
            raise
        finally:
            self._busy.remove(channel)
        self._idle.append(channel)
        if self._is_closed:
            self._close_idle()

    def _connect(self) -> grpc.Channel:
        if self._credentials is None:
            return grpc.insecure_channel(self._target, self._channel_options)
        return grpc.secure_channel(self._target, self._credentials, self._channel_options)

    def _close_idle(self) -> None:
        with suppress(IndexError):
            while True:
                self._idle.pop().close()

    async def sleep(self, seconds: float) -> None:
        time.sleep(seconds)

    async def aclose(self) -> None:
        self._is_closed = True
        for channel in self._busy.copy():
            channel.close()
        self._close_idle()


class AsyncGrpcTransport(_GrpcTransport):
    """A channel belongs to one event loop. With none kept, the client outlives `asyncio.run`."""

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self._busy: set[grpc.aio.Channel] = set()

    async def _ask(self, path: str, request: bytes, timeout: float) -> bytes:
        async with self._channel() as channel:
            method: grpc.aio.UnaryUnaryMultiCallable[bytes, bytes] = channel.unary_unary(path)
            return await method(request, timeout=timeout, metadata=self._metadata)

    async def _listen(self, path: str, request: bytes) -> AsyncGenerator[bytes, None]:
        async with self._channel() as channel:
            method: grpc.aio.UnaryStreamMultiCallable[bytes, bytes] = channel.unary_stream(path)
            call = method(request, metadata=self._metadata)
            while True:
                async with asyncio.timeout(self._timeout):
                    message = await call.read()
                if not isinstance(message, bytes):
                    return
                yield message

    @asynccontextmanager
    async def _channel(self) -> AsyncIterator[grpc.aio.Channel]:
        async with self._connect() as channel:
            self._busy.add(channel)
            try:
                yield channel
            except asyncio.CancelledError:
                # gRPC raises this for a closed channel too, in a task that nobody cancelled.
                if self._is_closed and (task := asyncio.current_task()) and not task.cancelling():
                    raise ServerConnectionError(f"The connection to {self.address} was closed.") from None
                raise
            finally:
                self._busy.remove(channel)

    def _connect(self) -> grpc.aio.Channel:
        if self._credentials is None:
            return grpc.aio.insecure_channel(self._target, self._channel_options)
        return grpc.aio.secure_channel(self._target, self._credentials, self._channel_options)

    async def sleep(self, seconds: float) -> None:
        await asyncio.sleep(seconds)

    async def aclose(self) -> None:
        self._is_closed = True
        for channel in self._busy.copy():
            await channel.close()


def _trusted_authorities() -> bytes | None:
    """gRPC's own list, unless the variable that the HTTP clients obey names another."""
    path = os.environ.get("SSL_CERT_FILE")
    try:
        return Path(path).read_bytes() if path else None
    except OSError as error:
        raise ValidationError(f"Cannot read SSL_CERT_FILE, {path!r}: {error.strerror}.") from error
