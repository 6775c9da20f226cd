"""`serve`: the supervisor of `start`, with a worker that has a whole catalog."""

import shlex
import socket
import subprocess
from typing import Any

from openllm.server.catalog.models_file import read_models_file
from openllm.server.catalog.settings import ServeSettings
from openllm.server.process import launch
from openllm.server.process.supervisor import Loaded, Supervisor
from openllm.settings import ServerSettings


def serve(**settings: Any) -> None:
    """Serve until SIGINT or SIGTERM. The keywords are the flags of `openllm serve`."""
    checked = ServeSettings.of(**settings)
    read_models_file(checked.catalog.models_file)  # A mistake in it shows now, and not in the worker.
    launch.serve(checked, CatalogSupervisor, _welcome)


class CatalogSupervisor(Supervisor):
    def _start_process(self, channel: socket.socket) -> subprocess.Popen[bytes]:
        return self._run_module("openllm.server.http.catalog_worker", [channel, self._listener])


def _welcome(loaded: Loaded, url: str, server: ServerSettings) -> str:
    endpoint = f"--endpoint {shlex.quote(url)}"
    return (
        f"Serving {loaded.model} at {url}\n\n"
        f"  Chat in a browser: {url}/chat\n"
        f"  List the models:   openllm ps --all {endpoint}\n"
        "  Add one:           openllm pull HuggingFaceTB/SmolLM2-360M-Instruct\n"
        f"  OpenAI clients:    base_url={f'{url}/v1'!r}\n\n"
        f"A model loads when a request names it. "
        f"{'The commands read the key from OPENLLM_API_KEY. ' if server.api_key else ''}Ctrl-C stops the server."
    )
