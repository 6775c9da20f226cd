"""The standard health service, which answers as /readyz does."""

from collections.abc import Callable
from typing import Any

from grpc_health.v1 import health
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse

from openllm_client.proto import SERVICE


class Health(health.aio.HealthServicer):
    def __init__(self, is_ready: Callable[[], bool]) -> None:
        super().__init__()
        self._is_ready = is_ready

    async def Check(self, request: HealthCheckRequest, context: Any) -> Any:
        await self.refresh()
        return await super().Check(request, context)

    async def refresh(self) -> None:
        """Ask the engine, and tell the watchers if its state has changed."""
        status = HealthCheckResponse.SERVING if self._is_ready() else HealthCheckResponse.NOT_SERVING
        for name in (health.OVERALL_HEALTH, SERVICE.full_name):
            await self.set(name, status)
