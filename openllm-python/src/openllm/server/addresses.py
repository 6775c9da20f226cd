"""Host names, and the listening socket."""

import errno
import ipaddress
import socket

from openllm_core.exceptions import ValidationError


def host_name(authority: str) -> str:
    """`Example.com:80` is `example.com`, and `[::1]:80` is `::1`."""
    if authority.startswith("["):
        return authority[1:].partition("]")[0].lower()
    name = authority.partition(":")[0] if authority.count(":") == 1 else authority
    return name.lower().removesuffix(".")


def is_address(host: str) -> bool:
    return _parse(host) is not None


def is_loopback(host: str) -> bool:
    address = _parse(host)
    return host.lower() == "localhost" if address is None else address.is_loopback


def is_local_name(host: str) -> bool:
    """Whether no stranger's DNS can stand behind this name: it is `localhost` or an address."""
    return host == "localhost" or host.endswith(".localhost") or is_address(host)


def listen(host: str, port: int, backlog: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family, backlog=backlog, dualstack_ipv6=host == "::")
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            message = f"Port {port} is in use on {host}: stop what uses it, or choose another with --port."
            raise ValidationError(message, param="port") from None
        message = f"Cannot listen on {host}, port {port}: {error.strerror}: check --host and --port."
        raise ValidationError(message, param="host") from None


def url_of(listener: socket.socket, *, tls: bool) -> str:
    """Where a client on this machine finds the server."""
    host, port = listener.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"{'https' if tls else 'http'}://{f'[{host}]' if ':' in host else host}:{port}"


def _parse(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(host)
    except ValueError:
        return None
