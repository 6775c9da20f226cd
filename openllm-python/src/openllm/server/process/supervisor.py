"""Start the workers, replace one that dies, and end them all.

BentoML's own supervisor would do, but that it restarts a worker that cannot load for ever, leaves its workers
running when it is killed, and shares one metrics folder among all the servers of a machine.
"""

import contextlib
import json
import logging
import os
import selectors
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

import attrs
import psutil
from prometheus_client.multiprocess import mark_process_dead

from openllm.machine.devices import Placement
from openllm.server.config import ServiceSettings
from openllm.store import pins
from openllm.usage_reports import NO_USAGE_REPORTS
from openllm_core import exceptions

logger = logging.getLogger("openllm.server")

_GENTLY, _AT_ONCE = b"g", b"!"


@attrs.frozen
class Loaded:
    """What a worker reports once it serves."""

    model: str
    generates: bool


@attrs.define
class _Worker:
    placement: Placement
    process: subprocess.Popen[bytes]
    channel: socket.socket
    ready: bool = False


class Supervisor:
    def __init__(self, settings: ServiceSettings, listener: socket.socket, on_ready: Callable[[Loaded], None]) -> None:
        if sys.platform == "win32":  # Workers inherit their sockets as file descriptors, and are stopped by signals.
            raise exceptions.UnsupportedError("The server does not run on Windows itself: start it in WSL.")
        self._settings = settings
        self._listener = listener
        self._on_ready: Callable[[Loaded], None] | None = on_ready
        self._workers: list[_Worker] = []
        self._stopping = False
        self._stop_requests, self._stop_sender = socket.socketpair()

    def stop(self, *, at_once: bool = False) -> None:
        """From any thread or signal handler. Running requests finish first, unless this is the second call."""
        with contextlib.suppress(OSError):  # It has ended already.
            self._stop_sender.send(_AT_ONCE if at_once else _GENTLY)

    def run(self, placements: Sequence[Placement]) -> None:
        """Return once `stop` has ended the workers. Raise what kept a worker from loading."""
        with (
            tempfile.TemporaryDirectory(prefix="openllm-metrics-", ignore_cleanup_errors=True) as self._metrics_dir,
            pins.PinFolder(Path(self._metrics_dir)).kept(),
            selectors.DefaultSelector() as self._selector,
            self._stop_requests,
            self._stop_sender,
        ):
            self._selector.register(self._stop_requests, selectors.EVENT_READ)
            # The first worker loads alone: it downloads, packs and compiles for the rest.
            first, *self._unstarted = placements
            try:
                self._spawn(first)
                while self._workers:
                    self._handle_next_event()
            finally:
                for worker in list(self._workers):
                    _kill(worker.process)
                    self._reap(worker)

    def _handle_next_event(self) -> None:
        workers = [key.data for key, _ in self._selector.select()]
        # A stop goes first: Ctrl-C reaches the workers too, and their end is then no fault.
        if None in workers:
            self._end_workers(at_once=self._stop_requests.recv(1) == _AT_ONCE or self._stopping)
        elif workers:
            self._hear_from(workers[0])

    def _hear_from(self, worker: _Worker) -> None:
        line = b""
        with contextlib.suppress(ConnectionError), worker.channel.makefile("rb") as lines:
            line = lines.readline()
        if not line:
            self._handle_exit(worker)
        elif "error" in (report := json.loads(line)):
            raise getattr(exceptions, report["kind"], exceptions.ModelLoadError)(report["error"])
        elif not self._stopping:
            worker.ready = True
            while self._unstarted:
                self._spawn(self._unstarted.pop(0))
            if self._on_ready is not None and all(worker.ready for worker in self._workers):
                self._on_ready(Loaded(**report))
                self._on_ready = None

    def _handle_exit(self, worker: _Worker) -> None:
        status = self._reap(worker)
        if self._stopping:
            return
        cause = f"signal {-status}" if status < 0 else f"status {status}"
        if not worker.ready:
            hint = "If memory ran out, try --quantize int8 or a smaller model." if status == -signal.SIGKILL else ""
            raise exceptions.ModelLoadError(f"The worker ended with {cause} while it loaded the model. {hint}".strip())
        logger.warning("Worker %d ended with %s. Starting another.", worker.process.pid, cause)
        self._spawn(worker.placement)

    def _end_workers(self, *, at_once: bool) -> None:
        if not at_once:
            logger.info("Stopping once running requests have finished. Signal again to stop at once.")
        self._listener.close()
        for worker in self._workers:
            if at_once:
                _kill(worker.process)
            else:
                worker.process.terminate()
        self._stopping = True

    def _spawn(self, placement: Placement) -> None:
        channel, far_end = socket.socketpair()
        with far_end:
            process = self._start_process(far_end)
        worker = _Worker(placement, process, channel)
        self._workers.append(worker)
        self._selector.register(channel, selectors.EVENT_READ, worker)
        # Not as arguments, where anyone on the machine could read the API keys.
        assignment = {"settings": self._settings.to_json(), "placement": attrs.asdict(placement)}
        channel.sendall(json.dumps(assignment).encode() + b"\n")

    def _start_process(self, channel: socket.socket) -> subprocess.Popen[bytes]:
        return self._run_module("openllm.server.http.worker", [channel, self._listener])

    def _run_module(self, module: str, sockets: Sequence[socket.socket]) -> subprocess.Popen[bytes]:
        descriptors = [each.fileno() for each in sockets]
        folders = dict.fromkeys(["PROMETHEUS_MULTIPROC_DIR", pins.FOLDER_VARIABLE], self._metrics_dir)
        return subprocess.Popen(
            [sys.executable, "-P", "-m", module, *map(str, descriptors)],
            stdin=subprocess.DEVNULL,
            pass_fds=descriptors,
            env={**os.environ, **NO_USAGE_REPORTS, **folders},
        )

    def _reap(self, worker: _Worker) -> int:
        status = worker.process.wait()
        self._workers.remove(worker)
        self._selector.unregister(worker.channel)
        worker.channel.close()
        mark_process_dead(worker.process.pid, self._metrics_dir)  # type: ignore[no-untyped-call]
        return status


def _kill(process: subprocess.Popen[bytes]) -> None:
    """End a worker and whatever its backend has started."""
    with contextlib.suppress(psutil.Error):
        for child in psutil.Process(process.pid).children(recursive=True) if process.poll() is None else ():
            child.kill()
    process.kill()
