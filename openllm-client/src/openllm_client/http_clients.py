"""The clients of a server that was started with `openllm start`.

httpx is imported when one is made, because `import openllm`, and with it every command, imports this module.
"""

from openllm_client.async_client import AsyncClient
from openllm_client.sync_client import Client
from openllm_client.transport import Transport


class HTTPClient(Client):
    """Calls an OpenLLM server. Threads may share one."""

    def _make_transport(self) -> Transport:
        from openllm_client.http_transport import BlockingHTTPTransport

        return BlockingHTTPTransport(self._options)


class AsyncHTTPClient(AsyncClient):
    """`HTTPClient` for asyncio. Await its methods, and the properties that ask the server."""

    def _make_transport(self) -> Transport:
        from openllm_client.http_transport import AsyncHTTPTransport

        return AsyncHTTPTransport(self._options)
