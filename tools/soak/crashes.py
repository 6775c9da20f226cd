"""Kills a server with SIGKILL while it writes its disk cache."""

import contextlib
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import httpx
import psutil

from tools.bench.servers import Server
from tools.soak.traffic import Case, ask

PATIENCE_S = 300


def kill_in_a_write(server: Server, http: httpx.Client, cases: Sequence[Case], home: Path) -> bool:
    """Return whether it left a file unfinished."""

    def send(case: Case) -> None:
        with contextlib.suppress(httpx.HTTPError):
            ask(http, case.path, case.body)

    def is_writing() -> bool:
        with contextlib.suppress(FileNotFoundError):
            return any((folder / "partial").stat().st_size for folder in folders)
        return False

    folders, processes = list(home.rglob("prefixes-v*/")), server.processes()
    senders = [threading.Thread(target=send, args=(case,)) for case in cases]
    for sender in senders:
        sender.start()
    deadline = time.monotonic() + PATIENCE_S
    while any(sender.is_alive() for sender in senders) and time.monotonic() < deadline:
        if is_writing():
            _tell(processes, psutil.Process.suspend)
            time.sleep(0.1)
            if is_writing():
                break
            _tell(processes, psutil.Process.resume)
        time.sleep(0.001)
    _tell(processes, psutil.Process.kill)
    for sender in senders:
        sender.join()
    return is_writing()


def _tell(processes: Sequence[psutil.Process], signal: Callable[[psutil.Process], None]) -> None:
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            signal(process)
