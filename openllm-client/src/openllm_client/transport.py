"""The seam between a client's methods and the wire, and when to try again."""

import random
from collections.abc import AsyncGenerator, Mapping
from typing import Any, Literal, Protocol

from openllm_client.options import Options
from openllm_core.exceptions import OpenLLMException

Operation = Literal["generate", "chat", "embed", "metadata", "render_chat", "health", "models", "tokenize", "unload"]
"""The last three, and `pull`, serve the commands and the framework adapters. Only HTTP has them."""
StreamOperation = Literal["generate", "chat", "pull"]

FIRST_DELAY = 0.5
LONGEST_DELAY = 8.0


class TryAgain(Exception):
    """A failure before any of the reply was seen, which a later attempt may not meet."""

    def __init__(self, error: OpenLLMException, retry_after: float | None = None) -> None:
        self.error = error
        """What the caller gets if there is no later attempt."""
        self.retry_after = retry_after
        """The seconds that the server asked for."""


def delay_before_retry(failure: TryAgain, num_retries: int, options: Options) -> float | None:
    """The seconds to wait after `num_retries` earlier retries, or None to give up."""
    if num_retries >= options.max_retries:
        return None
    if failure.retry_after is not None:
        return failure.retry_after if failure.retry_after <= options.timeout else None
    # The jitter keeps callers that were refused together from returning together.
    return min(FIRST_DELAY * 2.0 ** min(num_retries, 16), LONGEST_DELAY) * random.uniform(0.75, 1.0)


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
