"""On the PYTHONPATH of a cluster's processes: each notes that it is watched, and stops and notes any call out."""

import os
import sys
from pathlib import Path

_LOOPBACK = (None, "", "localhost", "127.0.0.1", "::1")


def _note(line):
    with Path(os.environ["CALLS_OUT_FILE"]).open("a") as notes:
        print(line, file=notes)


def _refuse_calls_out(event, arguments):
    if event == "socket.getaddrinfo":
        host = arguments[0]
    elif event in ("socket.connect", "socket.sendto") and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    else:
        return
    if (host.decode() if isinstance(host, bytes) else host) not in _LOOPBACK:
        _note(f"called {host} from {sys.argv[0]}")
        raise OSError(f"{host} is not this machine")


_note(f"watching {os.getpid()}")
sys.addaudithook(_refuse_calls_out)
