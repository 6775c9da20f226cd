"""The four clients. httpx or gRPC is imported when one is made, because every command imports this module."""

import importlib
from collections.abc import Mapping

from openllm_client.async_client import AsyncClient
from openllm_client.sync_client import Client
from openllm_client.transport import Transport
from openllm_core.exceptions import MissingDependencyError
from openllm_core.imports import pip_install

CLIENT_PACKAGES = {"grpc": "grpcio", "google.protobuf": "protobuf", "grpc_health": "grpcio-health-checking"}
"""The extra `grpc`: each distribution, by the module that it brings."""


class HTTPClient(Client):
    """Calls an OpenLLM server. Threads may share one."""

    def _make_transport(self) -> Transport:
        from openllm_client.http_transport import BlockingHTTPTransport

        return BlockingHTTPTransport(self._options)


class AsyncHTTPClient(AsyncClient):
    """`HTTPClient` for asyncio. Await its methods, and the properties that ask the server."""

    def _make_transport(self) -> Transport:
        from openllm_client.http_transport import AsyncHTTPTransport

        return AsyncHTTPTransport(self._options)


def require_grpc(packages: Mapping[str, str]) -> None:
    try:
        for module in packages:
            importlib.import_module(module)
    except ModuleNotFoundError as error:
        # Not `pip install openllm-client[grpc]`: on PyPI that name is another project's.
        raise MissingDependencyError(f"This needs gRPC: run `{pip_install(*packages.values())}`.") from error


class GrpcClient(Client):
    """`HTTPClient`, over gRPC. An address that starts with https:// means TLS."""

    def _make_transport(self) -> Transport:
        require_grpc(CLIENT_PACKAGES)
        from openllm_client.grpc_transport import BlockingGrpcTransport

        return BlockingGrpcTransport(self._options)


class AsyncGrpcClient(AsyncClient):
    """`GrpcClient` for asyncio. Await its methods, and the properties that ask the server."""

    def _make_transport(self) -> Transport:
        require_grpc(CLIENT_PACKAGES)
        from openllm_client.grpc_transport import AsyncGrpcTransport

        return AsyncGrpcTransport(self._options)
