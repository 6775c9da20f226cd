"""The seam between a client's methods and the wire."""

from collections.abc import AsyncGenerator, Mapping
from typing import Any, Literal, Protocol

from openllm_core.exceptions import OpenLLMException

Operation = Literal["generate", "chat", "embed", "metadata", "render_chat", "health", "models", "tokenize"]
"""The last two serve the framework adapters, and only HTTP has them."""
StreamOperation = Literal["generate", "chat"]


class TryAgain(Exception):
    """A failure before any of the reply was seen, which a later attempt may not meet."""

    def __init__(self, error: OpenLLMException, retry_after: float | None = None) -> None:
        self.error = error
        """What the caller gets if there is no later attempt."""
        self.retry_after = retry_after
        """The seconds that the server asked for."""


class Transport(Protocol):
    """Makes one attempt at an operation. Requests and replies are plain data, in the shapes of the HTTP routes.

    A failure is raised as `TryAgain` or as one of core's errors. A transport for a synchronous client blocks
    in these coroutines and never suspends.
    """

    @property
    def address(self) -> str: ...

    async def call(self, operation: Operation, body: Any = None, timeout: float | None = None) -> Any:
        """Return the whole reply. `timeout` replaces the client's."""

    def stream(self, operation: StreamOperation, body: Mapping[str, Any]) -> AsyncGenerator[Any, None]:
        """Yield the reply's events. Closing the generator hangs up. `TryAgain` never follows an event."""

    async def sleep(self, seconds: float) -> None: ...

    async def aclose(self) -> None: ...
