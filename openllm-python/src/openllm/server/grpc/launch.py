"""`start_grpc`: the supervisor of the HTTP server, with other workers."""

import shlex
import socket
import subprocess
from typing import Any

from openllm.server.config import ServiceSettings
from openllm.server.process.launch import serve
from openllm.server.process.supervisor import Loaded, Supervisor
from openllm.settings import HTTP_ONLY_SETTINGS, ServerSettings
from openllm_client.clients import CLIENT_PACKAGES, require_grpc
from openllm_core.exceptions import UnsupportedError


def start_grpc(model_id: str | None = None, **settings: Any) -> None:
    """Serve a model until SIGINT or SIGTERM. The keywords are the flags of `openllm start-grpc`."""
    service = ServiceSettings.of(model_id=model_id, **settings)
    check_for_grpc(service)
    serve(service, GrpcSupervisor, _welcome)


def check_for_grpc(settings: ServiceSettings) -> None:
    for name in sorted(settings.given.keys() & HTTP_ONLY_SETTINGS):
        raise UnsupportedError(f"{name} is a setting of the HTTP server alone: leave it out for gRPC.", param=name)
    require_grpc(CLIENT_PACKAGES | {"hpack": "hpack", "grpc_reflection": "grpcio-reflection"})


class GrpcSupervisor(Supervisor):
    def _start_process(self, channel: socket.socket) -> subprocess.Popen[bytes]:
        return self._run_module("openllm.server.grpc.worker", [channel, self._listener])


def _welcome(loaded: Loaded, url: str, server: ServerSettings) -> str:
    command = "query --chat" if loaded.generates else "embed"
    return (
        f"Serving {loaded.model} over gRPC at {url}\n\n"
        f"  openllm {command} --server-type grpc --endpoint {shlex.quote(url)} 'Why is the sky blue?'\n"
        f"  Python: openllm.client.GrpcClient({url!r})\n\n"
        f"{'Both read the key from OPENLLM_API_KEY. ' if server.api_key else ''}Ctrl-C stops the server."
    )
