"""The processes that vLLM starts."""

import contextlib

import psutil

from tests.support.server import eventually


def family_below(parent):
    """The host process, which is the one child of `parent` that holds vLLM, and then its descendants."""
    (host,) = [child for child in parent.children() if "openllm.backends.vllm.host" in child.cmdline()]
    return [host, *host.children(recursive=True)]


def is_alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def wait_until_gone(family):
    eventually(lambda: not any(map(is_alive, family)))


def listening_addresses(family):
    connections = [each for process in family for each in process.net_connections("inet")]
    return {each.laddr.ip for each in connections if each.status == psutil.CONN_LISTEN}
