"""A worker process: it loads the model, then serves the BentoML service on the supervisor's socket.

Its arguments are two sockets: a channel to the supervisor, and the one to listen on.
"""

import socket
import sys
from typing import Any

from openllm.patches import drop_bentomls_timeout
from openllm.server.catalog.catalog import Catalog
from openllm.server.config import ServiceSettings
from openllm.server.http.server import HttpServer
from openllm.server.http.service import create_service
from openllm.server.process.channel import SupervisorChannel
from openllm.server.process.loading import load_llm


def main(channel: socket.socket, listener: socket.socket) -> int:
    supervisor = SupervisorChannel(channel, ServiceSettings)
    listener.set_inheritable(False)
    try:
        catalog = Catalog.of_one(load_llm(supervisor.settings, supervisor.placement), supervisor.settings.server)
    except Exception as error:
        return supervisor.report_failure(error)
    return serve_catalog(supervisor, listener, catalog)


def serve_catalog(supervisor: SupervisorChannel[Any], listener: socket.socket, catalog: Catalog) -> int:
    settings = supervisor.settings
    try:
        app = create_service(settings, catalog).to_asgi()
        drop_bentomls_timeout(app, settings.server.server_timeout)
        server = HttpServer(app, settings.server, on_ready=lambda: supervisor.report_loaded(catalog.summary))
    except Exception as error:
        return supervisor.report_failure(error)
    server.run(sockets=[listener])
    return 0


if __name__ == "__main__":
    sys.exit(main(*(socket.socket(fileno=int(number)) for number in sys.argv[1:])))
