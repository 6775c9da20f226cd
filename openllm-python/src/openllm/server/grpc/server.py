"""The `grpc.aio` server: our service, health and reflection on one port."""

import asyncio
import os
import socket
import ssl
from pathlib import Path
from urllib.parse import quote

import grpc
from google.protobuf.descriptor_pool import DescriptorPool
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection, reflection_pb2

from openllm.server.catalog.catalog import Catalog
from openllm.server.connections import IDLE_SECONDS
from openllm.server.grpc.calls import Calls
from openllm.server.grpc.gate import Gate
from openllm.server.grpc.health import Health
from openllm.server.grpc.relay import Relay
from openllm.server.keys import ApiKeys
from openllm.server.limits import MAX_BODY_BYTES, MAX_GRPC_CALLS
from openllm.settings import ServerSettings
from openllm_client.proto import FILE, SERVICE
from openllm_core.exceptions import ValidationError

_LAST_WORDS_SECONDS = 1.0
_OPTIONS = (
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
    def __init__(self, catalog: Catalog, settings: ServerSettings, folder: Path) -> None:
        """`folder` is for the private socket behind the relay."""
        self._settings = settings
        self._path = folder / f"grpc-{os.getpid()}"
        self._relay = Relay(self._path, _tls(settings), ApiKeys(settings.api_key), takes_images=catalog.image_room > 0)
        self._health = Health(lambda: catalog.is_ready)
        self._calls = Calls(catalog, self._health)
        size_cap = ("grpc.max_receive_message_length", MAX_BODY_BYTES + catalog.image_room)
        self._server = grpc.aio.server(
            handlers=[self._calls.handler()], interceptors=[Gate(settings)], options=(size_cap, *_OPTIONS)
        )
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._server)
        _enable_reflection(self._server)

    async def start(self, listener: socket.socket) -> None:
        try:
            self._server.add_insecure_port(f"unix:{quote(str(self._path))}")
        except RuntimeError as error:
            raise ValidationError(f"gRPC cannot listen at {self._path}: set TMPDIR to a shorter path.") from error
        await self._health.refresh()
        await self._server.start()
        self._accepting = asyncio.create_task(self._relay.accept(listener))
        self._accepting.add_done_callback(lambda _: listener.close())

    async def stop(self) -> None:
        """Refuse new calls, and let the model's work finish."""
        self._accepting.cancel()
        await self._health.enter_graceful_shutdown()
        draining = asyncio.create_task(self._server.stop(self._settings.server_timeout))
        await self._calls.wait_until_idle()
        # What is left may never end by itself: watchers of health, and clients that have stopped reading.
        await self._server.stop(_LAST_WORDS_SECONDS)
        await draining
        await self._relay.finish(_LAST_WORDS_SECONDS)


def _tls(settings: ServerSettings) -> ssl.SSLContext | None:
    if settings.ssl_certfile is None:
        return None
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    context.load_cert_chain(settings.ssl_certfile, settings.ssl_keyfile)
    context.set_alpn_protocols(["h2"])
    return context


def _enable_reflection(server: grpc.aio.Server) -> None:
    pool = DescriptorPool()
    pool.Add(FILE)
    standard = (health_pb2.DESCRIPTOR, reflection_pb2.DESCRIPTOR)
    for file in standard:
        pool.AddSerializedFile(file.serialized_pb)
    names = [SERVICE.full_name, *(service.full_name for file in standard for service in file.services_by_name.values())]
    reflection.enable_server_reflection(names, server, pool)
