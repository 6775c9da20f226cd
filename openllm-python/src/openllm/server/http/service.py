"""The BentoML service. `openllm start` runs it, and so does `bentoml serve` on a module that holds it."""

import logging
import os
from typing import Any

import bentoml
import psutil

from openllm.machine.devices import detect_machine
from openllm.patches import replace_uvicorns_server
from openllm.server.addresses import is_address, is_loopback
from openllm.server.catalog.catalog import Catalog
from openllm.server.config import ServiceSettings
from openllm.server.http.app import create_router
from openllm.server.http.dialects import ROUTES
from openllm.server.http.gate import Gate
from openllm.server.http.protocol import BoundedServer
from openllm.server.logs import configure_logging
from openllm.server.process.launch import exposure_warning
from openllm.server.process.loading import load_llm
from openllm.settings import ServerSettings
from openllm.store import pins
from openllm.usage_reports import NO_USAGE_REPORTS

logger = logging.getLogger("openllm.server")

_TIMEOUT_MARGIN = 90
"""BentoML's timeout must never come before ours, which starts once the body is read."""


def create_service(settings: ServiceSettings, catalog: Catalog | None = None) -> "bentoml.Service[Any]":
    """Without a `catalog`, each of BentoML's workers loads the one model of the settings.

    The service declares no `bentoml.api`: only those decode BentoML's pickle content type.
    """
    os.environ.update(NO_USAGE_REPORTS)
    server, usual = settings.server, ServerSettings()
    placements = settings.placements(detect_machine()) if catalog is None else []
    if catalog is None:
        pins.share_with_children()
    if catalog is None and bentoml.server_context.worker_index:
        server = _as_bentoml_worker(server)

    class OpenLLM:
        models: Catalog

        def __init__(self) -> None:
            configure_logging(debug=server.debug)
            index = (bentoml.server_context.worker_index or 1) - 1
            OpenLLM.models = catalog or Catalog.of_one(load_llm(settings, placements[index % len(placements)]), server)

        async def __is_ready__(self) -> bool:
            return self.models.is_ready

        @bentoml.on_shutdown  # type: ignore[untyped-decorator]
        def close(self) -> None:
            self.models.close()

    service = bentoml.service(
        name=settings.family_config.service_name,
        workers=len(placements) or 1,
        # Only `bentoml serve` reads these. Its own default is every interface, and it takes no name and no port 0.
        http={"host": server.host if is_address(server.host) else usual.host, "port": server.port or usual.port},
        traffic={"timeout": server.server_timeout + _TIMEOUT_MARGIN},
        # Ours replace these two: they run before the key is checked, and take any path that is sent as a label.
        metrics={"enabled": False},
        logging={"access": {"enabled": False}},
        # Or each event of a stream makes a span, even with no exporter.
        tracing={"excluded_urls": ".*"},
    )(OpenLLM)
    service.add_asgi_middleware(Gate, settings=server, routes=ROUTES)
    service.mount_asgi_app(create_router(lambda: OpenLLM.models))
    return service


def _as_bentoml_worker(server: ServerSettings) -> ServerSettings:
    """Under `bentoml serve`, BentoML binds the port and makes the HTTP server. Our guards must hold all the same."""
    replace_uvicorns_server(BoundedServer)
    # Its --host never reaches a service, but the socket that this process was given tells.
    bound = [each.laddr.ip for each in psutil.Process().net_connections("tcp") if each.status == psutil.CONN_LISTEN]
    server = server.updated(host=min(bound, key=is_loopback, default=server.host))
    configure_logging(debug=server.debug)
    if warning := exposure_warning(server):
        logger.warning(warning.replace("--api-key", "OPENLLM_API_KEY"))
    return server
