"""uvicorn, set up as `start` promises."""

import math
import socket
from collections.abc import Callable

import uvicorn
from starlette.types import ASGIApp

from openllm.server.connections import IDLE_SECONDS
from openllm.server.http.protocol import BoundedServer
from openllm.settings import ServerSettings


class HttpServer(BoundedServer):
    def __init__(self, app: ASGIApp, settings: ServerSettings, on_ready: Callable[[], None]) -> None:
        config = uvicorn.Config(
            app,
            backlog=settings.backlog,
            ssl_certfile=settings.ssl_certfile,
            ssl_keyfile=settings.ssl_keyfile,
            timeout_keep_alive=IDLE_SECONDS,
            timeout_graceful_shutdown=math.ceil(settings.server_timeout),
            lifespan="on",
            log_config=None,
            access_log=False,
            server_header=False,
        )
        super().__init__(config)
        self._on_ready = on_ready

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        self._on_ready()
