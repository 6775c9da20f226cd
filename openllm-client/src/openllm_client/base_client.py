"""The arguments that every client takes."""

from abc import ABC, abstractmethod

from openllm_client.options import DEFAULT_MAX_RETRIES, DEFAULT_TIMEOUT, read_options
from openllm_client.transport import Transport


class BaseClient(ABC):
    def __init__(
        self,
        address: str | None = None,
        timeout: float = DEFAULT_TIMEOUT,
        *,
        api_key: str | None = None,
        max_retries: int = DEFAULT_MAX_RETRIES,
        model: str | None = None,
    ) -> None:
        """`address` falls back to OPENLLM_ENDPOINT and then to localhost:3000, and `api_key` to OPENLLM_API_KEY.

        `timeout` is the longest silence to bear, in seconds. `model` is the one to ask, where the server has several.
        """
        self._options = read_options(address, timeout, api_key, max_retries, model)
        self._transport = self._make_transport()

    @abstractmethod
    def _make_transport(self) -> Transport: ...

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.address!r})"

    @property
    def address(self) -> str:
        return self._transport.address
