"""uvicorn, set up as `start` promises."""

import gc
import math
import socket
from collections.abc import Callable

import uvicorn
from starlette.types import ASGIApp

from openllm.server.http_protocol import BoundedHttpProtocol
from openllm.settings import ServerSettings

_IDLE_CONNECTION_SECONDS = 75
"""Longer than clients and load balancers keep a connection, so that none reuses one that is being closed."""


class HttpServer(uvicorn.Server):
    def __init__(self, app: ASGIApp, settings: ServerSettings, on_ready: Callable[[], None]) -> None:
        config = uvicorn.Config(
            app,
            backlog=settings.backlog,
            ssl_certfile=settings.ssl_certfile,
            ssl_keyfile=settings.ssl_keyfile,
            timeout_keep_alive=_IDLE_CONNECTION_SECONDS,
            timeout_graceful_shutdown=math.ceil(settings.server_timeout),
            http=BoundedHttpProtocol,
            lifespan="on",
            ws="none",
            log_config=None,
            access_log=False,
            server_header=False,
        )
        super().__init__(config)
        self._on_ready = on_ready

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        # What exists now lives for ever. Walking it in each full collection would stall every stream.
        gc.freeze()
        self._on_ready()
