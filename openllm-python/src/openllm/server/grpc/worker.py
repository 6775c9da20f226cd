"""A worker process: it loads the model, then serves it over gRPC.

Its arguments are a channel to the supervisor and, for the first worker, a socket that holds the port meanwhile.
"""

import asyncio
import gc
import os
import signal
import socket
import sys

from openllm.devices import detect_machine
from openllm.llm import LLM
from openllm.server.loading import load_llm
from openllm.server.orders import Orders
from openllm.server.served import ServedModel


def main(channel: socket.socket, placeholder: socket.socket | None = None) -> int:
    orders = Orders(channel)
    placeholder = placeholder or socket.socket()
    placeholder.set_inheritable(False)
    os.register_at_fork(after_in_child=placeholder.close)  # A backend's own processes must not keep the port.
    # gRPC would log each failed handshake, and repeat in its own words what we report.
    os.environ.setdefault("GRPC_VERBOSITY", "INFO" if orders.settings.server.debug else "NONE")
    try:
        shares_port = len(orders.settings.placements(detect_machine())) > 1
        llm = load_llm(orders.settings, orders.placement)
    except Exception as error:
        return orders.report_failure(error)
    with llm:
        return asyncio.run(_serve(orders, llm, placeholder, shares_port=shares_port))


async def _serve(orders: Orders, llm: LLM, placeholder: socket.socket, *, shares_port: bool) -> int:
    from openllm.server.grpc.server import GrpcServer  # Only now: gRPC does not survive a backend's fork.

    settings = orders.settings.server
    server = GrpcServer(ServedModel(llm, settings), settings, shares_port=shares_port)
    stopping = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stopping.set)
    placeholder.close()
    try:
        await server.start()
    except Exception as error:
        return orders.report_failure(error)
    # What exists now lives for ever. Walking it in each full collection would stall every stream.
    gc.freeze()
    orders.report_ready(llm)
    await stopping.wait()
    await server.stop()
    return 0


if __name__ == "__main__":
    sys.exit(main(*(socket.socket(fileno=int(number)) for number in sys.argv[1:])))
