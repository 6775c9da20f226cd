"""The worker process of `openllm serve`. Its arguments are those of `worker.py`."""

import socket
import sys

from openllm.server.catalog.opening import open_catalog
from openllm.server.catalog.settings import ServeSettings
from openllm.server.http.worker import serve_catalog
from openllm.server.process.channel import SupervisorChannel


def main(channel: socket.socket, listener: socket.socket) -> int:
    supervisor = SupervisorChannel(channel, ServeSettings)
    listener.set_inheritable(False)
    try:
        catalog = open_catalog(supervisor.settings)
    except Exception as error:
        return supervisor.report_failure(error)
    return serve_catalog(supervisor, listener, catalog)


if __name__ == "__main__":
    sys.exit(main(*(socket.socket(fileno=int(number)) for number in sys.argv[1:])))
