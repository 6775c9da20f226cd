"""A worker's connections: how many there may be, and how long each may keep the server waiting."""

import asyncio
import contextlib
import math
import socket
import ssl
from collections.abc import Callable
from typing import Literal

import psutil

from openllm.server.http.body import READ_SECONDS
from openllm.server.limits import MAX_CONNECTIONS

Wait = Literal["head", "body", "reader", "next request", "watcher"]

IDLE_SECONDS = 75
"""Longer than clients and load balancers keep a connection, so that none reuses one that is being closed."""
SECONDS_FOR: dict[Wait, float] = {
    "head": 20,  # For a connection's first request, the TLS handshake counts too.
    # These leave time for a polite end to come first: a 408, a stream's last event, uvicorn's own close.
    "body": READ_SECONDS + 5,
    "reader": 60,
    "next request": IDLE_SECONDS + 5,
    "watcher": math.inf,  # It may be quiet for as long as there is room.
}

_SPARE_FILES = 128
_RETRY_SECONDS = 0.02


def room_for_connections(files_each: int) -> int:
    """How many leave this process files for its other work. It raises its own limit on them, if it may."""
    import resource  # Windows lacks it, and builds Bentos all the same.

    num_kept = psutil.Process().num_fds() + _SPARE_FILES
    wanted = num_kept + MAX_CONNECTIONS * files_each
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft == resource.RLIM_INFINITY or soft >= wanted:
        return MAX_CONNECTIONS
    soft = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
    resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
    return max(soft - num_kept, soft // 4) // files_each


class Connections:
    """When they are too many, the one that has kept the server waiting longest makes room for the newcomer.

    The event loop's own server would not do: it shows a connection only after its TLS handshake.
    """

    def __init__(
        self, new_protocol: Callable[["Connection"], asyncio.Protocol], tls: ssl.SSLContext | None, files_each: int = 1
    ) -> None:
        self._new_protocol = new_protocol
        self._tls = tls
        self._room = room_for_connections(files_each)
        self._openings: set[asyncio.Task[None]] = set()
        self.open: set[Connection] = set()
        self.waiting: dict[Connection, asyncio.TimerHandle] = {}
        """Oldest first, each with the timer that drops it."""

    async def accept(self, listener: socket.socket) -> None:
        """Until cancelled."""
        listener.setblocking(False)
        while True:
            try:
                accepted, _ = await asyncio.get_running_loop().sock_accept(listener)
            except ConnectionError:  # It left while it was queued.
                continue
            except OSError:  # Something else has used up the files.
                self._drop_oldest()
                await asyncio.sleep(_RETRY_SECONDS)
                continue
            opening = asyncio.create_task(self._open(Connection(self, accepted), accepted))
            self._openings.add(opening)
            opening.add_done_callback(self._openings.discard)
            if len(self.open) > self._room:
                self._drop_oldest()

    async def _open(self, connection: "Connection", accepted: socket.socket) -> None:
        try:
            if hasattr(socket, "TCP_USER_TIMEOUT") and accepted.family != socket.AF_UNIX:
                # Closing a connection waits for its unsent data, which a stalled client never takes.
                accepted.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, int(SECONDS_FOR["reader"] * 1000))
            loop = asyncio.get_running_loop()
            await loop.connect_accepted_socket(lambda: self._new_protocol(connection), accepted, ssl=self._tls)
        except OSError:  # The handshake failed.
            connection.drop()

    def _drop_oldest(self) -> None:
        if self.waiting:
            next(iter(self.waiting)).drop()


class Connection:
    """Its protocol gives it the transport, says what it waits for, and tells it of its end."""

    def __init__(self, connections: Connections, accepted: socket.socket) -> None:
        self.transport: asyncio.Transport | None = None
        self._connections = connections
        self._socket = accepted
        self._wait: Wait | None = None
        connections.open.add(self)
        self.wait_for("head")

    def wait_for(self, wait: Wait | None) -> None:
        """None is the server's turn. Only a change restarts the clock, so a trickle of bytes gains no time."""
        if wait == self._wait:
            return
        self._wait = wait
        if timer := self._connections.waiting.pop(self, None):
            timer.cancel()
        if wait is not None and self in self._connections.open:
            self._connections.waiting[self] = asyncio.get_running_loop().call_later(SECONDS_FOR[wait], self.drop)

    def drop(self) -> None:
        self.forget()
        if self.transport is not None:
            self.transport.abort()
        else:
            with contextlib.suppress(OSError):  # The event loop owns the socket, and closes it on seeing its end.
                self._socket.shutdown(socket.SHUT_RDWR)

    def forget(self) -> None:
        self._connections.open.discard(self)
        self.wait_for(None)
