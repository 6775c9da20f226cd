"""The synchronous face of `AsyncClient`."""

from functools import cached_property
from typing import Any, Self

from openllm_client.async_client import AsyncClient, AsyncHelpers
from openllm_client.base_client import BaseClient
from openllm_client.blocking import blocking, blocking_stream, finish
from openllm_client.options import Options
from openllm_client.transport import Transport
from openllm_core import MetadataOutput


class _Twin(AsyncClient):
    """Runs a synchronous client's calls, over that client's transport."""

    def __init__(self, transport: Transport, options: Options) -> None:
        self._transport = transport
        self._options = options

    def _make_transport(self) -> Transport:
        return self._transport


class Client(BaseClient):
    """The methods of `HTTPClient` and its kin. The transport must be a blocking one."""

    @cached_property
    def _twin(self) -> AsyncClient:
        return _Twin(self._transport, self._options)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    close = blocking(AsyncClient.aclose)
    query = blocking(AsyncClient.query)
    generate = blocking(AsyncClient.generate)
    generate_iterator = blocking_stream(AsyncClient.generate_iterator)
    generate_stream = blocking_stream(AsyncClient.generate_stream)
    chat = blocking(AsyncClient.chat)
    chat_iterator = blocking_stream(AsyncClient.chat_iterator)
    embed = blocking(AsyncClient.embed)
    health = blocking(AsyncClient.health)
    wait_until_server_ready = blocking(AsyncClient.wait_until_server_ready)

    @property
    def helpers(self) -> "Helpers":
        return Helpers(self._twin.helpers)

    @property
    def metadata(self) -> MetadataOutput:
        """What the server serves. It is asked once."""
        return finish(self._twin.metadata)

    @property
    def model_name(self) -> str:
        return self.metadata.model_name

    @property
    def model_id(self) -> str:
        return self.metadata.model_id

    @property
    def backend(self) -> str:
        return self.metadata.backend

    @property
    def configuration(self) -> dict[str, Any]:
        return finish(self._twin.configuration)

    # The names that the OpenLLM class of langchain-community reads.
    _metadata = metadata
    _config = configuration


class Helpers:
    def __init__(self, twin: AsyncHelpers) -> None:
        self._twin = twin

    messages = blocking(AsyncHelpers.messages)
