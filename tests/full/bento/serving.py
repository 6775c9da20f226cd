"""`bentoml serve`, on loopback."""

import contextlib
import socket
import subprocess
import tempfile
from pathlib import Path
from types import SimpleNamespace

import httpx
import psutil

from tests.support.server import PATIENCE, eventually


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def closed_url():
    return f"http://127.0.0.1:{free_port()}"


@contextlib.contextmanager
def serving(command, variables, key):
    """Yield once it is ready. `first_probe` is the first answer that any probe got."""
    port = free_port()
    with (
        tempfile.TemporaryDirectory() as folder,
        Path(folder, "log").open("w") as log,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=PATIENCE, trust_env=False) as stranger,
        httpx.Client(base_url=stranger.base_url, timeout=PATIENCE, trust_env=False, headers={"X-API-Key": key}) as http,
        subprocess.Popen(
            command, env=variables | {"BENTOML_PORT": str(port)}, cwd=folder, stdout=log, stderr=log
        ) as process,
    ):
        read_log = Path(folder, "log").read_text

        def probe():
            assert process.poll() is None, read_log()
            assert "Traceback" not in read_log(), read_log()
            with contextlib.suppress(httpx.ConnectError, httpx.ReadTimeout):
                return stranger.get("/readyz", timeout=10)
            return None

        try:
            first = eventually(probe, PATIENCE)
            yield SimpleNamespace(http=http, stranger=stranger, process=process, log=read_log, first_probe=first)
        finally:
            if process.poll() is None:
                for each in [process, *psutil.Process(process.pid).children(recursive=True)]:
                    each.kill()


def complete(http, prompt, **fields):
    reply = http.post("/v1/completions", json={"prompt": prompt, **fields})
    return reply.raise_for_status().json()["choices"][0]["text"]
