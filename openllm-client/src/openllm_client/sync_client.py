"""The synchronous face of `AsyncClient`."""

from typing import Any, Self

from openllm_client.async_client import AsyncClient, AsyncHelpers
from openllm_client.blocking import blocking, blocking_stream, finish
from openllm_client.options import Options
from openllm_client.transport import Transport
from openllm_core import MetadataOutput


class Client:
    """The methods of `HTTPClient` and its kin. The transport must be a blocking one."""

    def __init__(self, transport: Transport, options: Options) -> None:
        self._twin = AsyncClient(transport, options)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.address!r})"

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
    def address(self) -> str:
        return self._twin.address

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
    def framework(self) -> str:
        return self.backend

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
