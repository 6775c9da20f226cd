"""Many connections that say nothing, against a server with few files."""

import contextlib
import socket
from urllib.parse import urlsplit

import psutil
import pytest

from openllm.server.connections import room_for_connections

NUM_FILES, NUM_SILENT = 1024, 1100

needs_rlimit = pytest.mark.skipif(not psutil.LINUX, reason="only Linux sets another process's limits")


def limit_files(process):
    """The hard limit too. Call it on a process that has just started, so that its workers inherit it."""
    psutil.Process(process.pid).rlimit(psutil.RLIMIT_NOFILE, (NUM_FILES, NUM_FILES))


@contextlib.contextmanager
def silent_crowd(url):
    address = urlsplit(url)
    assert room_for_connections() > NUM_SILENT
    with contextlib.ExitStack() as stack:
        yield [
            stack.enter_context(socket.create_connection((address.hostname, address.port), timeout=60))
            for _ in range(NUM_SILENT)
        ]


def is_open(connection):
    connection.setblocking(False)
    try:
        return bool(connection.recv(1, socket.MSG_PEEK))
    except BlockingIOError:
        return True
    except ConnectionError:
        return False
