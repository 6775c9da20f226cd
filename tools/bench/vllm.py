"""What our server costs over vLLM's own, with the same engine and settings under both."""

import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

from tools.bench import servers
from tools.bench.laps import lead, run_rounds
from tools.bench.options import Options
from tools.bench.report import Row

SETTINGS = ["--dtype", "float32", "--max-model-len", "4096", "--max-num-seqs", "64"]
OURS, RIVAL = "OpenLLM vllm", "vLLM's server"


def vllm(options: Options) -> Iterator[Row]:
    if options.modes != ["default"]:
        raise SystemExit("A CPU build of vLLM does not quantise at load: leave out --modes.")
    python = options.vllm_python or Path(sys.executable)
    commands = {
        OURS: (["openllm", "start", options.model, "--backend", "vllm"], "/readyz"),
        RIVAL: (["vllm.entrypoints.openai.api_server", "--model", options.model], "/health"),
    }
    with ExitStack() as running:

        def start(name: str) -> servers.Server:
            command, health_path = commands[name]
            environment = servers.vllm_environment(python)
            return running.enter_context(
                servers.serve([str(python), "-m", *command, *SETTINGS], health_path, environment)
            )

        with ThreadPoolExecutor() as pool:  # A start takes minutes, and most of it on one core.
            contenders = {name: server.lap for name, server in zip(commands, pool.map(start, commands), strict=True)}
        for load in options.loads:
            rounds = run_rounds(contenders, load, options)
            yield lead(f"vllm, float32, {load}: share of its own server's speed", rounds, OURS, [RIVAL], at_least=0.95)
