"""A real server, for the length of a test."""

import contextlib
import threading
from collections.abc import Iterator, Mapping
from concurrent.futures import Future
from typing import Any, Literal

from openllm.machine.devices import detect_machine
from openllm.server.addresses import listen, url_of
from openllm.server.config import ServiceSettings
from openllm.server.grpc.launch import GrpcSupervisor, check_for_grpc
from openllm.server.process.supervisor import Loaded, Supervisor
from openllm_client import GrpcClient, HTTPClient
from openllm_core.exceptions import UnsupportedError, ValidationError

__all__ = ["run_server"]

_SERVER_TYPES: Mapping[str, tuple[type[Supervisor], type[HTTPClient | GrpcClient]]] = {
    "http": (Supervisor, HTTPClient),
    "grpc": (GrpcSupervisor, GrpcClient),
}


@contextlib.contextmanager
def run_server(
    model_id: str | None = None, *, server_type: Literal["http", "grpc"] = "http", **settings: Any
) -> Iterator[HTTPClient | GrpcClient]:
    """Serve a model from another process on a free port, and yield a client. The keywords are those of `start`.

    The server ends with the block, without waiting for its requests. What keeps it from starting is raised here.
    """
    if server_type not in _SERVER_TYPES:
        raise ValidationError(f"server_type must be http or grpc, not {server_type!r}.", param="server_type")
    supervisor_class, client_class = _SERVER_TYPES[server_type]
    service = ServiceSettings.of(**{"model_id": model_id, "host": "127.0.0.1", "port": 0, **settings})
    if server_type == "grpc":
        check_for_grpc(service)
    server, placements = service.server, service.placements(detect_machine())
    if server.replicas is not None:
        raise UnsupportedError("run_server starts no replicas: leave them out, or use `start`.", param="replicas")
    ready: Future[Loaded] = Future()
    with listen(server.host, server.port, server.backlog) as listener:
        url = url_of(listener, tls=server.ssl_certfile is not None)
        supervisor = supervisor_class(service, listener, ready.set_result)

        def supervise() -> None:
            try:
                supervisor.run(placements)
            except Exception as error:
                if ready.done():
                    raise
                ready.set_exception(error)

        thread = threading.Thread(target=supervise, name="openllm-supervisor", daemon=True)
        thread.start()
        try:
            ready.result()
            with client_class(url, api_key=next(iter(server.api_key), None)) as client:
                yield client
        finally:
            supervisor.stop(at_once=True)
            thread.join()
