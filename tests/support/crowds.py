"""Many connections that say nothing, against a server with few files."""

import contextlib
import socket
from urllib.parse import urlsplit

import httpx
import psutil
import pytest

from openllm.server.connections import room_for_connections
from tests.support.wire import KEY

NUM_FILES, NUM_SILENT = 1024, 1100

needs_rlimit = pytest.mark.skipif(not psutil.LINUX, reason="only Linux sets another process's limits")


def limit_files(process):
    """The hard limit too. Call it on a process that has just started, so that its workers inherit it."""
    psutil.Process(process.pid).rlimit(psutil.RLIMIT_NOFILE, (NUM_FILES, NUM_FILES))


@contextlib.contextmanager
def silent_crowd(url):
    address = urlsplit(url)
    assert room_for_connections(1) > NUM_SILENT
    with contextlib.ExitStack() as stack:
        yield [
            stack.enter_context(socket.create_connection((address.hostname, address.port), timeout=60))
            for _ in range(NUM_SILENT)
        ]


def check_room_is_made(url):
    """A request gets in while the crowd is held, and not because the crowd's time has run out."""
    with silent_crowd(url) as crowd:
        options = {"headers": {"X-API-Key": KEY}, "trust_env": False, "timeout": 60}
        assert httpx.post(f"{url}/v1/completions", json={"prompt": "a", "max_tokens": 1}, **options).status_code == 200
        assert not _is_open(crowd[0]) and _is_open(crowd[-1])


def _is_open(connection):
    connection.setblocking(False)
    try:
        return bool(connection.recv(1, socket.MSG_PEEK))
    except BlockingIOError:
        return True
    except ConnectionError:
        return False
