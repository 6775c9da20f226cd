"""The host process, seen from outside.

Inside the caller's process, vLLM would run an unguarded script again in each of its children, change the environment,
add its metrics to ours, stop at a Ctrl-C that should let requests finish, and outlive a SIGKILL.
"""

import contextlib
import logging
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from openllm.backends.vllm import messages
from openllm.machine.devices import Machine
from openllm.usage_reports import NO_USAGE_REPORTS
from openllm_core.engine_config import EngineConfig
from openllm_core.exceptions import ModelLoadError, OpenLLMException

logger = logging.getLogger("openllm")

_PATIENCE_SECONDS = 30
_LOOPBACK = {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}


def host_environment(engine: EngineConfig, machine: Machine, gpus: Sequence[str]) -> dict[str, str]:
    """Where the user has set one of vLLM's own variables, only the settings and the usage reports overrule it."""
    defaults = {
        "VLLM_LOGGING_LEVEL": "INFO" if logger.isEnabledFor(logging.DEBUG) else "WARNING",
        "VLLM_WORKER_MULTIPROC_METHOD": "spawn",  # The host has threads, so it must not fork.
    }
    defaults |= {} if engine.ray_address else _LOOPBACK
    defaults |= {} if gpus else _cpu_threads(engine, machine)
    environment = {**defaults, **os.environ, **NO_USAGE_REPORTS}
    if engine.ray_address:
        environment["RAY_ADDRESS"] = engine.ray_address
    if gpus and engine.device:
        environment[machine.gpu_variable] = ",".join(gpus)
    if engine.threads and not gpus:
        environment |= _cpu_threads(engine, machine)
    environment.pop("PROMETHEUS_MULTIPROC_DIR", None)
    # vLLM runs `ninja`, which pip put beside the interpreter, and that environment may not be activated.
    environment["PATH"] = os.pathsep.join([*os.get_exec_path(), str(Path(sys.executable).parent)])
    return environment


def _cpu_threads(engine: EngineConfig, machine: Machine) -> dict[str, str]:
    """Left alone, a CPU build of vLLM binds each of its workers to a whole NUMA node, and needs that many."""
    num_workers = (engine.tensor_parallel_size or 1) * engine.pipeline_parallel_size
    if engine.threads is None and num_workers == 1:
        return {}
    num_threads = max(1, (engine.threads or machine.num_cpus) // num_workers)
    return {"VLLM_CPU_OMP_THREADS_BIND": "nobind", "OMP_NUM_THREADS": str(num_threads)}


class HostProcess:
    """It leads a process group, which holds all that vLLM starts. It ends that group when its channel closes."""

    def __init__(self, environment: Mapping[str, str]) -> None:
        self._channel, far_end = socket.socketpair()
        with far_end:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "openllm.backends.vllm.host", str(far_end.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=2,  # vLLM logs to the standard output, which is the caller's to fill.
                pass_fds=[far_end.fileno()],
                env=environment,
                start_new_session=True,
            )
        self.incoming = messages.receive(self._channel)

    def load(self, command: messages.Load) -> messages.Loaded:
        try:
            self.send(command)
            match next(self.incoming, None):
                case messages.Loaded() as loaded:
                    return loaded
                case OpenLLMException() as error:
                    raise error
            raise ModelLoadError("vLLM ended while it loaded the model: see its log above. Memory may have run out.")
        except BaseException:
            self.hang_up()
            self.reap()
            raise

    def send(self, message: object) -> None:
        messages.send(self._channel, message)

    def hang_up(self) -> None:
        """From any thread. Whoever reads `incoming` sees it end, and must then call `reap`."""
        with contextlib.suppress(OSError):
            self._channel.shutdown(socket.SHUT_RDWR)

    def reap(self) -> None:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(_PATIENCE_SECONDS)
        with contextlib.suppress(ProcessLookupError):  # A host that was killed has left its group behind.
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        self.incoming.close()
        self._channel.close()
