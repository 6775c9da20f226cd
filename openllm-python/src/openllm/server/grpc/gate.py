"""The host's name, and the API key. Every method needs the key but health's, also one that does not exist."""

import contextvars
import functools
import uuid
from collections.abc import Awaitable, Callable
from typing import Any
from urllib.parse import unquote

import grpc
from grpc_health.v1 import health

from openllm.server.access import Record
from openllm.server.errors import Failure
from openllm.server.grpc.relay import AUTHORITY_KEY
from openllm.server.grpc.status import Context, conclude
from openllm.server.hosts import AllowedHosts
from openllm.server.keys import ApiKeys, wrong_key
from openllm.settings import ServerSettings

CALLER: contextvars.ContextVar[str] = contextvars.ContextVar("caller")
"""Who makes the call that is being handled."""


class Gate(grpc.aio.ServerInterceptor):
    def __init__(self, settings: ServerSettings) -> None:
        self._hosts = AllowedHosts(settings)
        self._keys = ApiKeys(settings.api_key)

    async def intercept_service(
        self,
        continuation: Callable[[grpc.HandlerCallDetails], Awaitable[Any]],
        handler_call_details: grpc.HandlerCallDetails,
    ) -> Any:
        # Of two fields with one name the later counts, and the relay's comes last.
        path, metadata = handler_call_details.method, dict(handler_call_details.invocation_metadata)
        authorization, api_key = (str(metadata.get(name, "")).encode() for name in ("authorization", "x-api-key"))
        failure = self._hosts.refusal(unquote(metadata[AUTHORITY_KEY]))
        if caller := self._keys.identify(authorization, api_key):
            CALLER.set(caller)
        elif not path.startswith(f"/{health.SERVICE_NAME}/"):
            failure = failure or wrong_key()
        if failure is None:
            return await continuation(handler_call_details)
        # Any kind of call fits a handler of streams, and it reads no message that it does not ask for.
        return grpc.stream_stream_rpc_method_handler(functools.partial(_refuse, path, failure))


async def _refuse(path: str, failure: Failure, requests: object, context: Context) -> None:
    conclude(context, path, Record(uuid.uuid4().hex, failure=failure), 0.0)
