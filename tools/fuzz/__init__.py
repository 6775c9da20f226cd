"""Feeds seeded, malformed input to what we parse or hand to native code.

Each module here is one target. Its `prepare(folder)` returns a function that makes one input from a random generator,
tries it, and raises unless the outcome is right or a clean refusal.
"""

import faulthandler
import importlib
import itertools
import multiprocessing
import os
import pkgutil
import random
import resource
import sys
import tempfile
import time
from multiprocessing.sharedctypes import Synchronized
from pathlib import Path

TARGETS = [module.name for module in pkgutil.iter_modules([str(Path(__file__).parent)]) if module.name[0] != "_"]
MAX_MEMORY = 4 * 2**30
MAX_INPUT_SECONDS = 120
MAX_FINDINGS = 10
_PREPARING = -1


def fuzz(target: str, seeds: range, seconds: float) -> tuple[int, list[int]]:
    """Return how many inputs were tried, and the seeds of those that ended their process."""
    processes = multiprocessing.get_context("spawn")
    seed, clock = processes.Value("q", _PREPARING), processes.Value("d", seconds)
    findings: list[int] = []
    start = seeds.start
    while start < seeds.stop and clock.value > 0 and len(findings) < MAX_FINDINGS:
        seed.value = _PREPARING
        with tempfile.TemporaryDirectory(prefix="openllm-fuzz-") as folder:
            child = processes.Process(target=_try_inputs, args=(target, folder, range(start, seeds.stop), seed, clock))
            child.start()
            child.join()
        if seed.value == _PREPARING:
            sys.exit(f"{target} could not be prepared.")
        if child.exitcode:
            findings.append(seed.value)
        start = seed.value + 1
    return start - seeds.start, findings


def _try_inputs(
    target: str, folder: str, seeds: range, seed: "Synchronized[int]", clock: "Synchronized[float]"
) -> None:
    os.environ.update(BENTOML_HOME=f"{folder}/store", BENTOML_DO_NOT_TRACK="true", HF_HUB_DISABLE_TELEMETRY="1")
    resource.setrlimit(resource.RLIMIT_DATA, (MAX_MEMORY, MAX_MEMORY))
    faulthandler.enable()
    try_one = importlib.import_module(f"tools.fuzz.{target}").prepare(Path(folder))
    for seed.value in itertools.takewhile(lambda _: clock.value > 0, seeds):
        began = time.monotonic()
        faulthandler.dump_traceback_later(MAX_INPUT_SECONDS, exit=True)
        try_one(random.Random(seed.value))
        clock.value -= time.monotonic() - began
    faulthandler.cancel_dump_traceback_later()
