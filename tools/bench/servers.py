"""Start our server and the peers on loopback, and leave nothing running."""

import contextlib
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path

import psutil

from openllm.machine.cpus import usable_cpus
from openllm.usage_reports import NO_USAGE_REPORTS
from tools import race
from tools.bench.options import FILE_MODES, Options, quantize_of

HOST = "127.0.0.1"
START_TIMEOUT_S = 1800


@dataclass(frozen=True)
class Server:
    url: str
    process: psutil.Process
    started_at: float

    def lap(self, load: race.Load, seed: str) -> race.Lap:
        return race.run(self.url, load, seed)

    def processes(self) -> list[psutil.Process]:
        return [self.process, *self.process.children(recursive=True)]


def ours(
    options: Options,
    mode: str,
    *flags: str,
    warm_up: bool = True,
    environment: Mapping[str, str] | None = None,
    model: str | None = None,
) -> AbstractContextManager[Server]:
    command = [sys.executable, "-m", "openllm", "start", model or options.model_for(mode), *flags]
    if mode in FILE_MODES and not model:
        command += ["--backend", "pt", "--runner", "fused"]
    if quantize := quantize_of(mode):
        command += ["--quantize", quantize]
    return serve(command, "/readyz", environment or {}, warm_up=warm_up)


@contextlib.contextmanager
def catalog(
    models: Mapping[str, race.Json], *flags: str, environment: Mapping[str, str] | None = None
) -> Iterator[Server]:
    """`openllm serve`, with only these models and none of them loaded. Each has its settings, or None for unset."""
    lines = []
    for name, settings in models.items():
        lines += [f"[models.{name}]", *(f"{key} = {json.dumps(value)}" for key, value in settings.items() if value)]
    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder, "models.toml")).write_text("\n".join(lines), encoding="utf-8")
        command = [sys.executable, "-m", "openllm", "serve", "--models", str(file), "--no-stored-models", *flags]
        with serve(command, "/readyz", environment or {}, warm_up=False) as server:
            yield server


def llama(llama_bin: Path, gguf: Path, num_users: int, slot_tokens: int, *flags: str) -> AbstractContextManager[Server]:
    # It commits its whole KV cache at the start, so it gets only the slots that the loads need.
    sizes = ["-t", str(usable_cpus()), "-np", str(num_users), "-c", str(num_users * slot_tokens)]
    return serve([str(llama_bin / "llama-server"), "-m", str(gguf), *sizes, *flags], "/health", {})


def vllm(python: Path, model: str) -> AbstractContextManager[Server]:
    command = [str(python), "-m", "vllm.entrypoints.openai.api_server", "--model", model]
    return serve([*command, "--dtype", "float32", "--max-model-len", "4096"], "/health", vllm_environment(python))


def vllm_environment(python: Path) -> dict[str, str]:
    environment = {
        "VLLM_HOST_IP": HOST,
        "GLOO_SOCKET_IFNAME": "lo",
        "VLLM_CPU_KVCACHE_SPACE": "3",
        "VLLM_CPU_NUM_OF_RESERVED_CPU": "0",
        "PATH": os.pathsep.join([str(python.parent), os.environ["PATH"]]),
    }
    if (openmp := python.parent.parent / "lib/libiomp5.so").exists():
        environment["LD_PRELOAD"] = str(openmp)
    return environment


@contextlib.contextmanager
def serve(
    command: Sequence[str], health_path: str, environment: Mapping[str, str], *, warm_up: bool = True
) -> Iterator[Server]:
    with socket.create_server((HOST, 0)) as probe:
        port = probe.getsockname()[1]
    command = [*command, "--host", HOST, "--port", str(port)]
    print("Starting", *command, file=sys.stderr, flush=True)
    with tempfile.TemporaryFile() as log:
        started_at = time.perf_counter()
        child = subprocess.Popen(
            command, env={**os.environ, **NO_USAGE_REPORTS, **environment}, stdout=log, stderr=subprocess.STDOUT
        )
        server = Server(f"http://{HOST}:{port}", psutil.Process(child.pid), started_at)
        try:
            while not answers(server.url + health_path):
                if child.poll() is not None or time.perf_counter() - started_at > START_TIMEOUT_S:
                    log.seek(0)
                    raise SystemExit(f"{log.read()[-4000:].decode(errors='replace')}\nThe server did not start.")
                time.sleep(0.05)
            if warm_up:
                server.lap(race.WARM_UP, "warm-up")
            yield server
        finally:
            stop(child, server)


def answers(url: str) -> bool:
    try:
        urllib.request.urlopen(url, timeout=5).close()
    except OSError:
        return False
    return True


def stop(child: "subprocess.Popen[bytes]", server: Server) -> None:
    if child.poll() is not None:
        return
    processes = server.processes()
    child.terminate()
    with contextlib.suppress(subprocess.TimeoutExpired):
        child.wait(timeout=20)
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    child.wait()
