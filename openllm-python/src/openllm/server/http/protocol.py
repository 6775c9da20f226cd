"""uvicorn with every part of a connection bounded. Only this file extends uvicorn's internal classes.

Its h11 protocol would not do instead. That too buffers pipelined requests without end and has no clock for a head,
and it parses and frames in Python, which each streamed event would pay for.
"""

import asyncio
import gc
import socket
from collections import deque
from typing import Any

import uvicorn
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle

from openllm.server import limits
from openllm.server.connections import Connection, Connections
from openllm.server.http.body_budget import BodyBudget


class BoundedServer(uvicorn.Server):
    """It accepts by itself, from the sockets that `run` is given."""

    def __init__(self, config: uvicorn.Config) -> None:
        config.app, config.ws = BodyBudget(config.app), "none"  # type: ignore[arg-type]
        super().__init__(config)
        self._accepting: list[asyncio.Task[None]] = []

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets and [])
        connections = Connections(self._new_protocol, self.config.ssl)
        for listener in sockets or ():
            listener.listen(self.config.backlog)
            self._accepting.append(asyncio.create_task(connections.accept(listener)))
        # What exists now lives for ever. Walking it in each full collection would stall every stream.
        gc.freeze()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        for task in self._accepting:
            task.cancel()
        await asyncio.gather(*self._accepting, return_exceptions=True)
        await super().shutdown(sockets)

    def _new_protocol(self, connection: Connection) -> asyncio.Protocol:
        state = {"server_state": self.server_state, "app_state": self.lifespan.state}
        return BoundedHttpProtocol(connection, config=self.config, **state)


class BoundedHttpProtocol(HttpToolsProtocol):
    """All of this comes before any key is checked. Nothing here is on the way of a streamed event."""

    def __init__(self, connection: Connection, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._connection = connection
        self._unanswered: deque[RequestResponseCycle] = deque()
        self._in_head = self._in_body = self._is_blocked = self._is_deaf = False
        self._num_fields = self._num_chunks = 0
        self._num_body_bytes = self._num_discarded_bytes = 0
        """Since the latest request began."""
        self._num_framing_bytes = 0
        """In a row, of a head, a chunk's extensions or trailers."""
        self._num_pipelined_bytes = 0

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._connection.transport = transport

    def connection_lost(self, exc: Exception | None) -> None:
        self._connection.forget()
        if self._unanswered:  # uvicorn tells the latest request of a hang-up, but the one that runs is the earliest.
            self.cycle = self._unanswered[0]
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        if not self._is_body_wanted:
            self._num_discarded_bytes += len(data)
        while data and not self._is_deaf:
            size = limits.MAX_HEAD_BYTES + 1 - self._num_framing_bytes
            piece, data = data[:size], data[size:]
            self._num_framing_bytes += len(piece)
            self._num_pipelined_bytes = self._num_pipelined_bytes + len(piece) if self._is_ahead else 0
            super().data_received(piece)
            if max(self._num_framing_bytes, self._num_pipelined_bytes) > limits.MAX_HEAD_BYTES:
                self.send_400_response(_over("The headers or trailers are", limits.MAX_HEAD_BYTES, "bytes"))
        # A refused body is read and thrown away, since many clients send it all before they look for an answer.
        if self._num_discarded_bytes > limits.MAX_DISCARDED_BYTES:
            self._connection.drop()

    def on_message_begin(self) -> None:
        if len(self._unanswered) >= limits.MAX_PIPELINED:
            self._stop_parsing(_over("The pipeline is", limits.MAX_PIPELINED, "requests"))
        super().on_message_begin()
        self._in_head = True
        self._num_body_bytes = self._num_discarded_bytes = self._num_fields = self._num_chunks = 0
        self._set_clock()

    def on_header(self, name: bytes, value: bytes) -> None:
        self._num_fields += 1
        if self._num_fields > limits.MAX_HEADERS:
            self._stop_parsing(_over("The headers and trailers are", limits.MAX_HEADERS, "fields"))
        if self._in_head:  # uvicorn would add a trailer to the headers, which have been checked by then.
            super().on_header(name, value)

    def on_headers_complete(self) -> None:
        super().on_headers_complete()
        self._unanswered.append(self.cycle)
        self._in_head, self._in_body, self._num_framing_bytes = False, True, 0
        self._set_clock()

    def on_body(self, body: bytes) -> None:
        self._num_chunks += 1
        self._num_body_bytes += len(body)
        if self._num_chunks > (cap := limits.MAX_CHUNKS * (1 + self._num_body_bytes // limits.MAX_BODY_BYTES)):
            self._stop_parsing(_over("The body is", cap, "chunks"))
        self._num_framing_bytes = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        super().on_message_complete()
        self._in_body, self._num_framing_bytes = False, 0
        self._set_clock()

    def on_response_complete(self) -> None:
        self._unanswered.popleft().body.clear()  # What a refusal left unread would stay until the next request.
        super().on_response_complete()
        self._set_clock()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._is_blocked = True
        self._set_clock()

    def resume_writing(self) -> None:
        super().resume_writing()
        self._is_blocked = False
        self._set_clock()

    def send_400_response(self, msg: str) -> None:
        """Parse no more. Whole requests that came earlier get their answers, of which the last ends the connection."""
        if self._is_deaf:
            return
        self._is_deaf = True
        if self._is_ahead:
            self._unanswered[-2 if self._in_body else -1].keep_alive = False
        elif self._in_body and self.cycle.response_started:
            self.transport.close()
        else:
            super().send_400_response(msg)

    @property
    def _is_ahead(self) -> bool:
        """Whether a whole request is still to be answered, so that what comes now is pipelined."""
        return len(self._unanswered) > (1 if self._in_body else 0)

    @property
    def _is_body_wanted(self) -> bool:
        """If so, its route caps it."""
        return self._in_body and not (self._is_deaf or self._is_ahead or self.cycle.response_started)

    def _stop_parsing(self, message: str) -> None:
        """Only an exception stops the parser in the middle of its data."""
        self.send_400_response(message)
        raise ValueError(message)

    def _set_clock(self) -> None:
        if self._is_blocked:
            self._connection.wait_for("reader")
        elif self._is_ahead:
            self._connection.wait_for(None)
        else:
            self._connection.wait_for("body" if self._in_body else "head" if self._in_head else "next request")


def _over(subject: str, cap: int, unit: str) -> str:
    return f"{subject} over this server's limit of {cap} {unit}."
