"""A worker process: it loads the model, then serves the BentoML service on the supervisor's socket.

Its arguments are two sockets: a channel to the supervisor, and the one to listen on.
"""

import gc
import math
import socket
import sys
from collections.abc import Callable

import uvicorn

from openllm.llm import LLM
from openllm.server.config import ServiceSettings
from openllm.server.http_protocol import BoundedHttpProtocol
from openllm.server.loading import load_llm
from openllm.server.orders import Orders
from openllm.server.service import create_service

_IDLE_CONNECTION_SECONDS = 75
"""Longer than clients and load balancers keep a connection, so that none reuses one that is being closed."""


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, on_ready: Callable[[], None]) -> None:
        super().__init__(config)
        self._on_ready = on_ready

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        # What exists now lives for ever. Walking it in each full collection would stall every stream.
        gc.freeze()
        self._on_ready()


def main(channel: socket.socket, listener: socket.socket) -> int:
    orders = Orders(channel)
    listener.set_inheritable(False)
    try:
        llm = load_llm(orders.settings, orders.placement)
        config = _configure_uvicorn(orders.settings, llm)
    except Exception as error:
        return orders.report_failure(error)
    _Server(config, on_ready=lambda: orders.report_ready(llm)).run(sockets=[listener])
    return 0


def _configure_uvicorn(settings: ServiceSettings, llm: LLM) -> uvicorn.Config:
    server = settings.server
    return uvicorn.Config(
        create_service(settings, llm).to_asgi(),
        backlog=server.backlog,
        ssl_certfile=server.ssl_certfile,
        ssl_keyfile=server.ssl_keyfile,
        timeout_keep_alive=_IDLE_CONNECTION_SECONDS,
        timeout_graceful_shutdown=math.ceil(server.server_timeout),
        http=BoundedHttpProtocol,
        lifespan="on",
        ws="none",
        log_config=None,
        access_log=False,
        server_header=False,
    )


if __name__ == "__main__":
    sys.exit(main(*(socket.socket(fileno=int(number)) for number in sys.argv[1:])))
