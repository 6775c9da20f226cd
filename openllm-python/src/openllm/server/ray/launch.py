"""`start --replicas`: the supervisor of the HTTP server, whose one worker is the front."""

import importlib.util
import socket
import subprocess
from urllib.parse import urlsplit

from openllm.extras import install_command
from openllm.machine.devices import Machine, Placement, detect_machine
from openllm.server.config import ServiceSettings
from openllm.server.process.launch import serve
from openllm.server.process.supervisor import Supervisor
from openllm.server.ray.shares import share_machine
from openllm.settings import ServerSettings
from openllm_core.exceptions import MissingDependencyError, UnsupportedError, ValidationError

_CONNECT_SECONDS = 10


def serve_replicas(settings: ServiceSettings) -> None:
    """Serve until SIGINT or SIGTERM."""
    _check_settings(settings)
    if not all(map(importlib.util.find_spec, ("ray", "fastapi"))):  # Ray alone, as vLLM may bring it, lacks Serve's.
        raise MissingDependencyError(f"--replicas needs Ray Serve: run `{install_command('ray')}`.")
    if (address := settings.engine.ray_address) is None:
        share_machine(settings, detect_machine())
    else:
        _check_address(address)
    serve(_FrontSettings(settings.given), _FrontSupervisor)


def _check_settings(settings: ServiceSettings) -> None:
    counts = ServerSettings.read_environment().keys() | settings.given.keys()
    for name in sorted(counts & {"api_workers", "workers_per_resource"}):
        raise UnsupportedError(f"replicas and {name} both count the model's copies: leave one out.", param=name)
    engine = settings.engine
    if engine.ray_address is not None and engine.device not in ((), ("cpu",), ("all",)):
        raise UnsupportedError("On a running cluster Ray picks the GPUs: give --device all or cpu.", param="device")


def _check_address(address: str) -> None:
    """Ray itself would try for minutes."""
    try:
        parts = urlsplit(f"//{address}")
        if parts.path or not parts.hostname or not parts.port:
            raise ValueError(address)
        socket.create_connection((parts.hostname, parts.port), _CONNECT_SECONDS).close()
    except ValueError:
        message = f"{address!r} is not HOST:PORT: give the address that `ray start --head` printed."
        raise ValidationError(message, param="ray_address") from None
    except OSError as error:
        message = f"No Ray cluster answers at {address} ({error.strerror or error}): check --ray-address."
        raise ValidationError(message, param="ray_address") from None


class _FrontSettings(ServiceSettings):
    def placements(self, machine: Machine) -> list[Placement]:
        return [Placement()]


class _FrontSupervisor(Supervisor):
    _has_hung_up = False

    def _start_process(self, channel: socket.socket) -> subprocess.Popen[bytes]:
        return self._run_module("openllm.server.ray.front", [channel, self._listener])

    def _end_workers(self, *, at_once: bool) -> None:
        if not at_once or self._has_hung_up:
            super()._end_workers(at_once=at_once)
            return
        # Killed, the front would leave its replicas on a cluster that it has joined. As an orphan it removes them.
        self._stopping = self._has_hung_up = True
        for worker in self._workers:
            worker.channel.shutdown(socket.SHUT_WR)
