"""A worker process: it loads the model, then serves the BentoML service on the supervisor's socket.

Its arguments are two sockets: a channel to the supervisor, and the one to listen on.
Over the channel, one line of orders comes in and one line of report goes out.
"""

import contextlib
import gc
import json
import logging
import math
import os
import shutil
import signal
import socket
import sys
import threading
from collections.abc import Callable
from typing import NoReturn

import psutil
import uvicorn

from openllm.devices import Placement
from openllm.llm import LLM
from openllm.server.config import ServiceSettings
from openllm.server.http_protocol import BoundedHttpProtocol
from openllm.server.loading import load_llm
from openllm.server.logs import configure_logging
from openllm.server.service import create_service
from openllm_core.exceptions import OpenLLMException

logger = logging.getLogger("openllm.server")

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
    def report(**fields: object) -> None:
        channel.sendall(json.dumps(fields).encode() + b"\n")

    # Until uvicorn takes the signals over, there is nothing to finish.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    channel.set_inheritable(False)
    listener.set_inheritable(False)
    orders = json.loads(channel.makefile("rb").readline())
    threading.Thread(target=_die_with_supervisor, args=(channel,), name="openllm-orphan-watch", daemon=True).start()
    settings = ServiceSettings.from_json(orders["settings"])
    configure_logging(debug=settings.server.debug)
    try:
        llm = load_llm(settings, Placement(**orders["placement"]))
        config = _configure_uvicorn(settings, llm)
    except Exception as error:
        logger.debug("The model did not load.", exc_info=True)
        report(error=_one_line(error), kind=type(error).__name__)
        return 1
    name = (*settings.server.served_model_name, llm.model_id)[0]
    _Server(config, on_ready=lambda: report(model=name, generates=llm.supports_generation)).run(sockets=[listener])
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


def _one_line(error: Exception) -> str:
    text = " ".join(str(error).split())
    if isinstance(error, OpenLLMException):
        return text
    return f"The model did not load ({type(error).__name__}: {text[:500]}). --debug shows the traceback."


def _die_with_supervisor(channel: socket.socket) -> NoReturn:
    """The channel closes when the supervisor ends, even by SIGKILL."""
    with contextlib.suppress(OSError):
        channel.recv(1)
    for child in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            child.kill()
    shutil.rmtree(os.environ["PROMETHEUS_MULTIPROC_DIR"], ignore_errors=True)
    os._exit(1)


if __name__ == "__main__":
    sys.exit(main(*(socket.socket(fileno=int(number)) for number in sys.argv[1:])))
