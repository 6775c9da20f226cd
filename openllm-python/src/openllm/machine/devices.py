"""Share a machine's cores and GPUs among workers."""

import contextlib
import itertools
import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import TypeVar

import attrs

from openllm.machine.cpus import usable_cpus
from openllm.machine.gpus import is_named, is_uuid, select_gpus
from openllm_core.exceptions import ValidationError

__all__ = ["Machine", "Placement", "assign", "detect_machine", "is_named", "parse_visible", "select_gpus"]

T = TypeVar("T")

NVIDIA_VARIABLE = "CUDA_VISIBLE_DEVICES"
AMD_VARIABLE = "HIP_VISIBLE_DEVICES"


@attrs.frozen(kw_only=True)
class Machine:
    """What this process may use."""

    cores: tuple[int, ...]
    """Logical CPUs, with the threads of one physical core side by side."""
    num_cpus: int
    """Fewer than the cores under a container's quota."""
    gpus: tuple[str, ...] = ()
    """Indices or UUIDs, as the driver knows them."""
    gpu_variable: str = NVIDIA_VARIABLE
    gpu_vendor: str | None = None
    """NVIDIA, AMD or Apple, also if none of the GPUs can be used. Without it, they are taken to suit any backend."""

    def select(self, device: Sequence[str]) -> tuple[str, ...]:
        """Where there are GPUs but none that can be used, `all` is none of them, and no mistake."""
        return select_gpus(self.gpus, () if self.gpu_vendor and not is_named(device) else device)


@attrs.frozen(kw_only=True)
class Placement:
    """One worker's share. What is empty is left as the worker finds it."""

    cores: tuple[int, ...] = ()
    num_threads: int | None = None
    gpus: tuple[str, ...] = ()
    gpu_variable: str = NVIDIA_VARIABLE
    gpu_share: float = 1.0
    """The part of each GPU's memory that is this worker's."""

    def apply(self) -> None:
        """Confine this process. Threads and drivers that have started already are not affected."""
        if self.cores and hasattr(os, "sched_setaffinity"):
            os.sched_setaffinity(0, self.cores)
        if self.gpus:
            os.environ[self.gpu_variable] = ",".join(self.gpus)


def assign(
    machine: Machine,
    *,
    device: Sequence[str] = (),
    num_workers: int | None = None,
    workers_per_resource: float | str = 1,
) -> list[Placement]:
    """Give each worker its own GPUs or, with no GPU, its own cores. The whole CPU counts as one resource."""
    gpus = machine.select(device)
    if num_workers is None:
        num_workers = _count_workers(len(gpus) or 1, workers_per_resource)
    if not gpus:
        return _share_cores(machine, num_workers)
    if num_workers <= len(gpus):
        # Equal groups, since a model splits over one number of GPUs and perhaps not over another.
        size = len(gpus) // num_workers
        groups = _split(gpus[: size * num_workers], num_workers)
        return [Placement(gpus=group, gpu_variable=machine.gpu_variable) for group in groups]
    turns = list(itertools.islice(itertools.cycle(gpus), num_workers))
    return [Placement(gpus=(gpu,), gpu_variable=machine.gpu_variable, gpu_share=1 / turns.count(gpu)) for gpu in turns]


def parse_visible(value: str) -> tuple[str, ...]:
    """Read a list such as CUDA_VISIBLE_DEVICES as the driver does: up to its first invalid entry."""
    entries = (entry.strip() for entry in value.split(","))
    return tuple(itertools.takewhile(lambda entry: entry.isdecimal() or is_uuid(entry), entries))


def detect_machine() -> Machine:
    cores = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1)
    num_gpus, vendor, variable = _count_nvidia_gpus(), "NVIDIA", NVIDIA_VARIABLE
    if not num_gpus:
        num_gpus, vendor = _count_amd_gpus(), "AMD"
        # AMD's runtime obeys NVIDIA's variable too, unless its own is set.
        variable = AMD_VARIABLE if AMD_VARIABLE in os.environ else NVIDIA_VARIABLE
    gpus = tuple(map(str, range(num_gpus)))
    if gpus and variable in os.environ:
        named = parse_visible(os.environ[variable])  # An index past the last GPU ends the list too.
        gpus = tuple(itertools.takewhile(lambda gpu: is_uuid(gpu) or int(gpu) < num_gpus, named))
    cores_in_order = tuple(sorted(cores, key=lambda core: (_first_sibling(core), core)))
    return Machine(
        cores=cores_in_order,
        num_cpus=usable_cpus(),
        gpus=gpus,
        gpu_variable=variable,
        gpu_vendor=vendor if gpus else None,
    )


def _count_workers(num_resources: int, per_resource: float | str) -> int:
    if per_resource == "conserved":
        return 1
    if isinstance(per_resource, str):  # round_robin
        return num_resources
    # The slack lets 0.33 mean a third.
    return max(1, math.floor(num_resources * per_resource + 0.05))


def _share_cores(machine: Machine, num_workers: int) -> list[Placement]:
    if num_workers == 1:
        return [Placement()]
    if num_workers > len(machine.cores):
        raise ValidationError(
            f"{num_workers} workers need a core each and there are {len(machine.cores)}: ask for fewer workers.",
            param="api_workers",
        )
    quota = math.ceil(machine.num_cpus / num_workers)
    return [Placement(cores=cores, num_threads=min(len(cores), quota)) for cores in _split(machine.cores, num_workers)]


def _split(items: Sequence[T], num_parts: int) -> list[tuple[T, ...]]:
    edges = [len(items) * part // num_parts for part in range(num_parts + 1)]
    return [tuple(items[start:end]) for start, end in itertools.pairwise(edges)]


def _first_sibling(core: int) -> int:
    with contextlib.suppress(OSError, ValueError):
        siblings = Path(f"/sys/devices/system/cpu/cpu{core}/topology/thread_siblings_list").read_text()
        return int(siblings.replace("-", ",").split(",")[0])
    return core


def _count_nvidia_gpus() -> int:
    import pynvml

    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        return 0
    try:
        return int(pynvml.nvmlDeviceGetCount())
    finally:
        pynvml.nvmlShutdown()


def _count_amd_gpus() -> int:
    if not os.access("/dev/kfd", os.R_OK | os.W_OK):
        return 0
    if "ROCR_VISIBLE_DEVICES" in os.environ:
        return len(parse_visible(os.environ["ROCR_VISIBLE_DEVICES"]))
    num_gpus = 0
    for node in Path("/sys/class/kfd/kfd/topology/nodes").glob("*/gpu_id"):
        with contextlib.suppress(OSError):  # A container may not read the nodes of GPUs that it was not given.
            num_gpus += node.read_text().strip() != "0"
    return num_gpus
