"""The clients of a server that was started with `openllm start`.

httpx is imported when one is made, because `import openllm`, and with it every command, imports this module.
"""

from openllm_client.async_client import AsyncClient
from openllm_client.options import DEFAULT_MAX_RETRIES, DEFAULT_TIMEOUT, read_options
from openllm_client.sync_client import Client


class HTTPClient(Client):
    """Calls an OpenLLM server. Threads may share one.

    `address` falls back to OPENLLM_ENDPOINT and then to localhost:3000, and `api_key` to OPENLLM_API_KEY.
    `timeout` is the longest silence to bear, in seconds.
    """

    def __init__(
        self,
        address: str | None = None,
        timeout: float = DEFAULT_TIMEOUT,
        *,
        api_key: str | None = None,
        max_retries: int = DEFAULT_MAX_RETRIES,
    ) -> None:
        from openllm_client.http_transport import BlockingHTTPTransport

        options = read_options(address, timeout, api_key, max_retries)
        super().__init__(BlockingHTTPTransport(options), options)


class AsyncHTTPClient(AsyncClient):
    """`HTTPClient` for asyncio. Await its methods, and the properties that ask the server."""

    def __init__(
        self,
        address: str | None = None,
        timeout: float = DEFAULT_TIMEOUT,
        *,
        api_key: str | None = None,
        max_retries: int = DEFAULT_MAX_RETRIES,
    ) -> None:
        from openllm_client.http_transport import AsyncHTTPTransport

        options = read_options(address, timeout, api_key, max_retries)
        super().__init__(AsyncHTTPTransport(options), options)
