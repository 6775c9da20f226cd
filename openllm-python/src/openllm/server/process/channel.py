"""A worker's end of its channel to the supervisor. One line of settings comes in, and one line of report goes out."""

import contextlib
import json
import logging
import os
import shutil
import signal
import socket
import threading
from typing import Generic, NoReturn, TypeVar

import psutil

from openllm.machine.devices import Placement
from openllm.server.config import ServiceSettings
from openllm.server.logs import configure_logging
from openllm.server.process.supervisor import Loaded
from openllm_core.exceptions import OpenLLMException

logger = logging.getLogger("openllm.server")

S = TypeVar("S", bound=ServiceSettings)


class SupervisorChannel(Generic[S]):
    """Opening it sets up this process's log, and ties its life to the supervisor's."""

    def __init__(self, channel: socket.socket, kind: type[S]) -> None:
        # Until a server takes the signals over, there is nothing to finish.
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        channel.set_inheritable(False)
        assignment = json.loads(channel.makefile("rb").readline())
        self.orphan_cleanup = contextlib.ExitStack()
        """What to undo before this process exits because the supervisor has gone."""
        self.orphan_cleanup.callback(shutil.rmtree, os.environ["PROMETHEUS_MULTIPROC_DIR"], ignore_errors=True)
        arguments = (channel, self.orphan_cleanup)
        threading.Thread(target=_die_with_supervisor, args=arguments, name="openllm-orphan-watch", daemon=True).start()
        self._channel = channel
        self.settings = kind.from_json(assignment["settings"])
        self.placement = Placement(**assignment["placement"])
        configure_logging(debug=self.settings.server.debug)

    def report_loaded(self, loaded: Loaded) -> None:
        self._report(model=loaded.model, generates=loaded.generates)

    def report_failure(self, error: Exception) -> int:
        """Return the status to exit with."""
        logger.debug("The model did not load.", exc_info=error)
        self._report(error=one_line(error), kind=type(error).__name__)
        return 1

    def _report(self, **fields: object) -> None:
        self._channel.sendall(json.dumps(fields).encode() + b"\n")


def one_line(error: Exception) -> str:
    text = " ".join(str(error).split())
    if isinstance(error, OpenLLMException):
        return text
    return f"The model did not load ({type(error).__name__}: {text[:500]}). --debug shows the traceback."


def _die_with_supervisor(channel: socket.socket, orphan_cleanup: contextlib.ExitStack) -> NoReturn:
    """The channel closes when the supervisor ends, even by SIGKILL."""
    with contextlib.suppress(OSError):
        channel.recv(1)
    try:
        kill_descendants()
        orphan_cleanup.close()
    finally:
        os._exit(1)


def kill_descendants() -> None:
    for child in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            child.kill()
