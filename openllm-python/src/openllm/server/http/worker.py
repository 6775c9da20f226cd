"""A worker process: it loads the model, then serves the BentoML service on the supervisor's socket.

Its arguments are two sockets: a channel to the supervisor, and the one to listen on.
"""

import socket
import sys

from openllm.patches import drop_bentomls_timeout
from openllm.server.http.server import HttpServer
from openllm.server.http.service import create_service
from openllm.server.process.channel import SupervisorChannel
from openllm.server.process.loading import load_llm


def main(channel: socket.socket, listener: socket.socket) -> int:
    supervisor = SupervisorChannel(channel)
    listener.set_inheritable(False)
    try:
        llm = load_llm(supervisor.settings, supervisor.placement)
        app = create_service(supervisor.settings, llm).to_asgi()
        drop_bentomls_timeout(app, supervisor.settings.server.server_timeout)
        server = HttpServer(app, supervisor.settings.server, on_ready=lambda: supervisor.report_ready(llm))
    except Exception as error:
        return supervisor.report_failure(error)
    server.run(sockets=[listener])
    return 0


if __name__ == "__main__":
    sys.exit(main(*(socket.socket(fileno=int(number)) for number in sys.argv[1:])))
