"""The `grpc.aio` server: our service, health and reflection on one port."""

import asyncio
from pathlib import Path

import grpc
from google.protobuf.descriptor_pool import DescriptorPool
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection, reflection_pb2

from openllm.server.addresses import listen
from openllm.server.connections import IDLE_SECONDS, room_for_connections
from openllm.server.grpc.calls import Calls
from openllm.server.grpc.gate import Gate
from openllm.server.grpc.health import Health
from openllm.server.limits import MAX_BODY_BYTES, MAX_GRPC_CALLS
from openllm.server.served import ServedModel
from openllm.settings import ServerSettings
from openllm_client.proto import FILE, SERVICE
from openllm_core.exceptions import ValidationError

_LAST_WORDS_SECONDS = 1.0
_OPTIONS = (
    ("grpc.max_receive_message_length", MAX_BODY_BYTES),
    # gRPC cannot drop a silent connection to make room, only turn the newcomer away. So silence must end soon.
    ("grpc.server_handshake_timeout_ms", 5_000),
    ("grpc.max_connection_idle_ms", IDLE_SECONDS * 1000),
    ("grpc.max_concurrent_streams", MAX_GRPC_CALLS),
    # A peer that has vanished is found out within about a minute, and its work ends.
    ("grpc.keepalive_time_ms", 40_000),
    ("grpc.keepalive_timeout_ms", 20_000),
    ("grpc.http2.ping_timeout_ms", 20_000),
    ("grpc.http2.max_pings_without_data", 0),
    # By default, a client that pings to keep a long call alive is thrown out.
    ("grpc.http2.min_ping_interval_without_data_ms", 5_000),
    ("grpc.keepalive_permit_without_calls", 1),
)


class GrpcServer:
    """Only workers that share a port set SO_REUSEPORT. With it, gRPC's default, another server can take calls too."""

    def __init__(self, served: ServedModel, settings: ServerSettings, *, shares_port: bool) -> None:
        self._settings = settings
        self._health = Health(served.llm.stats)
        self._calls = Calls(served, self._health)
        self._server = grpc.aio.server(
            handlers=[self._calls.handler()],
            interceptors=[Gate(settings.api_key)],
            options=[
                *_OPTIONS,
                ("grpc.so_reuseport", int(shares_port)),
                ("grpc.max_allowed_incoming_connections", room_for_connections()),
            ],
        )
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._server)
        _enable_reflection(self._server)

    async def start(self) -> None:
        self._bind(self._settings.host, self._settings.port)
        await self._health.refresh()
        await self._server.start()

    async def stop(self) -> None:
        """Refuse new calls, and let the model's work finish."""
        await self._health.enter_graceful_shutdown()
        draining = asyncio.create_task(self._server.stop(self._settings.server_timeout))
        await self._calls.wait_until_idle()
        # What is left may never end by itself: watchers of health, and clients that have stopped reading.
        await self._server.stop(_LAST_WORDS_SECONDS)
        await draining

    def _bind(self, host: str, port: int) -> None:
        address = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
        try:
            if (certificate := self._settings.ssl_certfile) is None:
                self._server.add_insecure_port(address)
            else:
                pair = Path(self._settings.ssl_keyfile or certificate).read_bytes(), Path(certificate).read_bytes()
                self._server.add_secure_port(address, grpc.ssl_server_credentials([pair]))
        except RuntimeError as error:
            listen(host, port, 1).close()  # gRPC gives no reason, and this raises one if the address is at fault.
            cure = "check that the certificate has an RSA or ECDSA key" if certificate else "check --host and --port"
            raise ValidationError(f"gRPC cannot listen on {address}: {cure}.") from error


def _enable_reflection(server: grpc.aio.Server) -> None:
    pool = DescriptorPool()
    pool.Add(FILE)
    standard = (health_pb2.DESCRIPTOR, reflection_pb2.DESCRIPTOR)
    for file in standard:
        pool.AddSerializedFile(file.serialized_pb)
    names = [SERVICE.full_name, *(service.full_name for file in standard for service in file.services_by_name.values())]
    reflection.enable_server_reflection(names, server, pool)
