"""The API key, which every method needs but health's: reflection too, and methods that do not exist."""

import functools
import uuid
from collections.abc import Awaitable, Callable, Iterable
from typing import Any

import grpc
from grpc_health.v1 import health

from openllm.server.access import Record
from openllm.server.grpc.status import Context, conclude
from openllm.server.keys import ApiKeys, wrong_key


class Gate(grpc.aio.ServerInterceptor):
    def __init__(self, keys: Iterable[str]) -> None:
        self._keys = ApiKeys(keys)

    async def intercept_service(
        self,
        continuation: Callable[[grpc.HandlerCallDetails], Awaitable[Any]],
        handler_call_details: grpc.HandlerCallDetails,
    ) -> Any:
        path, metadata = handler_call_details.method, dict(handler_call_details.invocation_metadata)
        authorization, api_key = (str(metadata.get(name, "")).encode() for name in ("authorization", "x-api-key"))
        if path.startswith(f"/{health.SERVICE_NAME}/") or self._keys.admit(authorization, api_key):
            return await continuation(handler_call_details)
        # Any kind of call fits a handler of streams, and it reads no message that it does not ask for.
        return grpc.stream_stream_rpc_method_handler(functools.partial(_refuse, path))


async def _refuse(path: str, requests: object, context: Context) -> None:
    conclude(context, path, Record(uuid.uuid4().hex, failure=wrong_key()), 0.0)
