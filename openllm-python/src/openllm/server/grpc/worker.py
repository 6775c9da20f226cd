"""A worker process: it loads the model, then serves it over gRPC.

Its arguments are two sockets: a channel to the supervisor, and the one to listen on.
"""

import asyncio
import gc
import os
import signal
import socket
import sys
from pathlib import Path

from openllm.llm.llm import LLM
from openllm.server.catalog.catalog import Catalog
from openllm.server.config import ServiceSettings
from openllm.server.process.channel import SupervisorChannel
from openllm.server.process.loading import load_llm


def main(channel: socket.socket, listener: socket.socket) -> int:
    supervisor = SupervisorChannel(channel, ServiceSettings)
    listener.set_inheritable(False)
    # gRPC would log each failed handshake, and repeat in its own words what we report.
    os.environ.setdefault("GRPC_VERBOSITY", "INFO" if supervisor.settings.server.debug else "NONE")
    try:
        llm = load_llm(supervisor.settings, supervisor.placement)
    except Exception as error:
        return supervisor.report_failure(error)
    with llm:
        return asyncio.run(_serve(supervisor, llm, listener))


async def _serve(supervisor: SupervisorChannel[ServiceSettings], llm: LLM, listener: socket.socket) -> int:
    from openllm.server.grpc.server import GrpcServer  # Only now: gRPC does not survive a backend's fork.

    settings = supervisor.settings.server
    catalog = Catalog.of_one(llm, settings)
    # The metrics' folder is private to this server, and is removed however it ends.
    server = GrpcServer(catalog, settings, Path(os.environ["PROMETHEUS_MULTIPROC_DIR"]))
    stopping = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stopping.set)
    try:
        await server.start(listener)
    except Exception as error:
        return supervisor.report_failure(error)
    # What exists now lives for ever. Walking it in each full collection would stall every stream.
    gc.freeze()
    supervisor.report_loaded(catalog.summary)
    await stopping.wait()
    await server.stop()
    return 0


if __name__ == "__main__":
    sys.exit(main(*(socket.socket(fileno=int(number)) for number in sys.argv[1:])))
