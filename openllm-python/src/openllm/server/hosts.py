"""The names by which a client may call the server, over any transport."""

from openllm.server.addresses import host_name, is_local_name, is_loopback
from openllm.server.errors import Failure
from openllm.settings import ServerSettings


class AllowedHosts:
    """A web page can point its own name at 127.0.0.1, but it cannot change the Host that the browser sends."""

    def __init__(self, settings: ServerSettings) -> None:
        self.names = frozenset(map(host_name, settings.allowed_host))
        self._allows_all = "*" in self.names or not (self.names or is_loopback(settings.host))

    def refusal(self, authority: str) -> Failure | None:
        host = host_name(authority)
        if self._allows_all or host in self.names or is_local_name(host):
            return None
        message = f"The host {host[:100]!r} is not allowed: start the server with --allowed-host to allow it."
        return Failure(403, "host_not_allowed", message)
