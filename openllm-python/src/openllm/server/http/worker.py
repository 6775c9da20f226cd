"""A worker process: it loads the model, then serves the BentoML service on the supervisor's socket.

Its arguments are two sockets: a channel to the supervisor, and the one to listen on.
"""

import socket
import sys
from collections.abc import Callable
from typing import TypeVar

from openllm.patches import drop_bentomls_timeout
from openllm.server.catalog.catalog import Catalog
from openllm.server.config import ServiceSettings
from openllm.server.http.server import HttpServer
from openllm.server.http.service import create_service
from openllm.server.process.channel import SupervisorChannel
from openllm.server.process.loading import load_llm

S = TypeVar("S", bound=ServiceSettings)


def run_worker(kind: type[S], open_catalog: Callable[[SupervisorChannel[S]], Catalog]) -> int:
    channel, listener = (socket.socket(fileno=int(number)) for number in sys.argv[1:])
    supervisor = SupervisorChannel(channel, kind)
    listener.set_inheritable(False)
    settings = supervisor.settings
    try:
        catalog = open_catalog(supervisor)
        app = create_service(settings, catalog).to_asgi()
        drop_bentomls_timeout(app, settings.server.server_timeout)
        server = HttpServer(app, settings.server, on_ready=lambda: supervisor.report_loaded(catalog.summary))
    except Exception as error:
        return supervisor.report_failure(error)
    server.run(sockets=[listener])
    return 0


def _load_the_model(supervisor: SupervisorChannel[ServiceSettings]) -> Catalog:
    return Catalog.of_one(load_llm(supervisor.settings, supervisor.placement), supervisor.settings.server)


if __name__ == "__main__":
    sys.exit(run_worker(ServiceSettings, _load_the_model))
