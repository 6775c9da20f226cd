"""`openllm batch` against the server, on the same requests."""

import json
import math
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

from tools import race
from tools.bench import servers
from tools.bench.laps import Contender, lead, run_rounds
from tools.bench.options import Options, quantize_of
from tools.bench.report import Row


def batch(options: Options) -> Iterator[Row]:
    for mode in options.modes:
        command = [sys.executable, "-m", "openllm", "batch", options.model_for(mode)]
        command += ["--quantize", quantize] if (quantize := quantize_of(mode)) else []
        with servers.ours(options, mode) as server:
            for load in options.loads:
                narrow = f"batch of {options.load(load).users} at once"
                contenders: dict[str, Contender] = {
                    "server": server.lap,
                    "batch": partial(lap, command),
                    narrow: partial(lap, [*command, f"--max-num-seqs={options.load(load).users}"]),
                }
                rounds = run_rounds(contenders, load, options)
                yield lead(f"{load}: batch against the server ({mode})", rounds, "batch", ["server"], at_least=1)
                yield lead(f"{load}: {narrow} against the server ({mode})", rounds, narrow, ["server"])


def lap(command: Sequence[str], load: race.Load, seed: str) -> race.Lap:
    """From when the model is loaded, which is when the output so far appears, until the output is in its place."""
    common = {"max_tokens": load.new_tokens, "ignore_eos": True, **race.SAMPLING}
    requests = [
        {"custom_id": str(number), "url": "/v1/completions", "body": {**common, "prompt": prompt}}
        for number, prompt in enumerate(race.prompts_of(load, seed))
    ]
    with tempfile.TemporaryDirectory() as folder:
        source, output = Path(folder, "in.jsonl"), Path(folder, "out.jsonl")
        source.write_text("\n".join(map(json.dumps, requests)))
        with subprocess.Popen([*command, source, output, "--no-progress"]) as process:
            start = time_when(process, Path(folder, "out.jsonl.unfinished", output.name), output)
            seconds = time_when(process, output) - start
        if process.returncode:
            raise SystemExit("The batch failed.")
        records = map(json.loads, output.read_bytes().splitlines())
        made = sum(record["response"]["body"]["usage"]["completion_tokens"] for record in records)
    if made != load.requests * load.new_tokens:
        raise SystemExit(f"The batch made {made} tokens of {load.requests * load.new_tokens}.")
    return race.Lap(made / seconds, math.nan)


def time_when(process: "subprocess.Popen[bytes]", *files: Path) -> float:
    while process.poll() is None and not any(file.exists() for file in files):
        time.sleep(0.01)
    return time.perf_counter()
