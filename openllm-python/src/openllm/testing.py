"""A real server, for the length of a test."""

import contextlib
import threading
from collections.abc import Iterator
from concurrent.futures import Future
from typing import Any

from openllm.devices import detect_machine
from openllm.server.addresses import listen, url_of
from openllm.server.config import ServiceSettings
from openllm.server.supervisor import Loaded, Supervisor
from openllm_client import HTTPClient

__all__ = ["run_server"]


@contextlib.contextmanager
def run_server(model_id: str | None = None, **settings: Any) -> Iterator[HTTPClient]:
    """Serve a model from another process on a free port, and yield a client. The keywords are those of `start`.

    The server ends with the block, without waiting for its requests. What keeps it from starting is raised here.
    """
    service = ServiceSettings.of(**{"model_id": model_id, "host": "127.0.0.1", "port": 0, **settings})
    server, placements = service.server, service.placements(detect_machine())
    ready: Future[Loaded] = Future()
    with listen(server.host, server.port, server.backlog) as listener:
        url = url_of(listener, tls=server.ssl_certfile is not None)
        supervisor = Supervisor(service, listener, ready.set_result)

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
            with HTTPClient(url, api_key=next(iter(server.api_key), None)) as client:
                yield client
        finally:
            supervisor.stop(at_once=True)
            thread.join()
