"""The clients of a server that was started with `openllm start-grpc`. gRPC is imported when one is made."""

import importlib
from collections.abc import Mapping

from openllm_client.async_client import AsyncClient
from openllm_client.sync_client import Client
from openllm_client.transport import Transport
from openllm_core.exceptions import MissingDependencyError
from openllm_core.imports import pip_install

CLIENT_PACKAGES = {"grpc": "grpcio", "google.protobuf": "protobuf", "grpc_health": "grpcio-health-checking"}
"""The extra `grpc`: each distribution, by the module that it brings."""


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
