"""Which of this machine's GPUs a backend can compute on. That depends on how its library was built, and the driver."""

import functools
import json
import logging
import platform
import runpy
import subprocess
import sys
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import attrs

from openllm.machine.devices import Machine, detect_machine
from openllm.machine.gpus import is_named, select_gpus
from openllm_core.engine_config import EngineConfig
from openllm_core.exceptions import GpuNotAvailableError
from openllm_core.resources import has_gpu_driver

logger = logging.getLogger("openllm")

_ON_TORCH = ("pt", "vllm")
_PROGRAM = "import sys; from openllm.backends.gpu_support import report; report(sys.argv[1])"
_MAX_SECONDS = 120


class Support(NamedTuple):
    places: Sequence[int]
    """Of the GPUs that it can use, among the visible ones."""
    reason: str
    """Why it cannot use the others."""


def choose_gpus(backend: str, device: Sequence[str]) -> list[int]:
    """The places, among the visible GPUs, of those to load a model on. An empty list means the CPU."""
    if list(device) == ["cpu"]:
        return []
    machine = _machine_for(backend, detect_machine())
    wanted = select_gpus(machine.gpus, device)
    if unplaced := [gpu for gpu in wanted if gpu not in machine.gpus]:
        cure = "give its index, or name it in CUDA_VISIBLE_DEVICES"
        raise GpuNotAvailableError(f"This backend cannot find the GPU {unplaced[0]} by its UUID: {cure}.")
    if not wanted:
        return []
    return [machine.gpus.index(gpu) for gpu in _kept(machine, device, _ask(backend, machine), say=True)]


def for_torch(engine: EngineConfig) -> EngineConfig:
    """`engine`, on the CPU if torch can use none of the GPUs. A build for the CPU is not imported to learn that."""
    if engine.device == ("cpu",):
        return engine
    machine = detect_machine()
    if machine.gpus:
        # torch knows every GPU's UUID, so it has the last word on which are meant.
        has_gpu = bool(_kept(machine, engine.device, _ask("pt", machine), say=True))
    elif has_gpu_driver() and any(_torch_build()[1:]):  # Only torch can count these, as AMD's under WSL.
        has_gpu = bool(engine.device or _ask("pt", machine).places)
    else:
        has_gpu = bool(select_gpus((), engine.device))
    return engine.updated(device=(engine.device or "all") if has_gpu else "cpu")


def usable_machine(backend: str, machine: Machine, device: Sequence[str]) -> Machine:
    """`machine` without the GPUs that the backend cannot use. Nothing heavy is imported."""
    machine = _machine_for(backend, machine)
    if machine.gpu_vendor is None or not select_gpus(machine.gpus, device):
        return machine
    kept = _kept(machine, device, _ask_in_child(backend, machine), say=False)
    return machine if is_named(device) else attrs.evolve(machine, gpus=kept)


def report(backend: str) -> None:
    """What a child process runs for a parent that must not import the backend's library."""
    print(json.dumps(_ask(backend, _machine_for(backend, detect_machine()))))


def _kept(machine: Machine, device: Sequence[str], support: Support, *, say: bool) -> tuple[str, ...]:
    """The usable ones of the GPUs that `device` means. To lose one that the user named is an error."""
    wanted = select_gpus(machine.gpus, device)
    unusable = [gpu for place, gpu in enumerate(machine.gpus) if place not in support.places]
    kept = tuple(gpu for gpu in wanted if support.places and gpu not in unusable)
    if kept != wanted and is_named(device):
        raise GpuNotAvailableError(f"Cannot use --device {','.join(device)}, since {support.reason}. Or leave it out.")
    if say and not kept:
        logger.warning("Running on the CPU and not on the GPU, since %s.", support.reason)
    return kept


def _machine_for(backend: str, machine: Machine) -> Machine:
    """Of our backends only llama.cpp computes on Metal, so for the others a Mac has no GPU."""
    if backend == "ggml" and not machine.gpus and (platform.system(), platform.machine()) == ("Darwin", "arm64"):
        return attrs.evolve(machine, gpus=("0",), gpu_vendor="Apple")
    return machine


def _ask(backend: str, machine: Machine) -> Support:
    count, reason = len(machine.gpus), ""
    if backend in _ON_TORCH:
        return _ask_torch_build(machine) or _ask_torch()
    if backend == "ggml":
        import llama_cpp

        count = count if llama_cpp.llama_supports_gpu_offload() else 0
        reason = "llama-cpp-python was not built for this GPU: build it again with CMAKE_ARGS, as its manual says"
    elif backend == "ctranslate":
        import ctranslate2

        count = ctranslate2.get_cuda_device_count()
        reason = "this build of CTranslate2 finds no GPU: check the driver, or use --backend pt"
    elif backend in ("flax", "tf"):
        from openllm.backends.keras.framework import start_framework

        name = "jax" if backend == "flax" else "tensorflow"
        count, reason = start_framework(name, None).num_gpus(), f"{name} finds no GPU: install its build for this GPU"
    return Support(list(range(count)), reason)


@functools.cache
def _ask_in_child(backend: str, machine: Machine) -> Support:
    if backend in _ON_TORCH and (support := _ask_torch_build(machine)):
        return support
    try:
        command = [sys.executable, "-P", "-c", _PROGRAM, backend]
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=_MAX_SECONDS, check=True)
    except subprocess.SubprocessError:  # The library is missing or broken, which a worker will explain.
        return Support(range(len(machine.gpus)), "")
    return Support(*json.loads(done.stdout.splitlines()[-1]))


def _ask_torch_build(machine: Machine) -> Support | None:
    """None if torch was built for this make of GPU, so that it must be asked itself."""
    version, cuda, hip = _torch_build()
    if machine.gpu_vendor not in ("NVIDIA", "AMD") or (cuda if machine.gpu_vendor == "NVIDIA" else hip):
        return None
    needed = "CUDA" if machine.gpu_vendor == "NVIDIA" else "ROCm"
    return Support([], f"torch {version} was not built for {machine.gpu_vendor}'s GPUs: install its {needed} build")


def _torch_build() -> tuple[str, str | None, str | None]:
    """The versions of torch, its CUDA and its ROCm. Importing `torch.version` would import all of torch."""
    if torch := sys.modules.get("torch"):
        names = vars(torch.version)
    else:
        spec = find_spec("torch")
        names = runpy.run_path(str(Path(spec.origin).with_name("version.py"))) if spec and spec.origin else {}
    return names.get("__version__", ""), names.get("cuda"), names.get("hip")


def _ask_torch() -> Support:
    from openllm.runners.pytorch.devices import usable_gpus, visible_gpus

    if visible_gpus():
        return Support(usable_gpus(), "this build of torch has no kernels for that GPU: install one that has")
    return Support([], "torch finds no GPU: update the driver, or install a build of torch that suits it")
