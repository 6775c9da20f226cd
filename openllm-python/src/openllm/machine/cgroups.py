"""The limits that Linux's control groups, of either version, put on this process."""

import contextlib
import math
from collections.abc import Iterator
from pathlib import Path

_ROOT = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")
_MEMORY_FILES = (
    ("memory.max", "memory.current", "inactive_file"),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
)
"""In versions 2 and 1: the limit, the use, and the line of `memory.stat` for what the kernel can take back."""
_CPU_FILES = (("cpu.max",), ("cpu.cfs_quota_us", "cpu.cfs_period_us"))


def cpu_quota(root: Path = _ROOT, membership: Path = _MEMBERSHIP) -> float:
    """The tightest limit, in cores."""
    quotas = [math.inf]
    for folder in _groups("cpu", root, membership):
        for names in _CPU_FILES:
            with contextlib.suppress(OSError, ValueError):  # the other version's files, or a limit of "max"
                quota, period = (int(word) for name in names for word in (folder / name).read_text().split())
                quotas.append(quota / period if quota > 0 else math.inf)
    return min(quotas)


def memory_room(root: Path = _ROOT, membership: Path = _MEMBERSHIP) -> float:
    """The bytes that are left under the tightest limit."""
    rooms = [math.inf]
    for folder in _groups("memory", root, membership):
        for limit, usage, reclaimable in _MEMORY_FILES:
            with contextlib.suppress(OSError, ValueError):
                room = int((folder / limit).read_text()) - int((folder / usage).read_text())
                stats = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
                rooms.append(room + int(stats.get(reclaimable, 0)))
    return min(rooms)


def _groups(controller: str, root: Path, membership: Path) -> Iterator[Path]:
    """The folders of this process's group and its ancestors. A container may see only some of them."""
    for line in membership.read_text().splitlines() if membership.exists() else []:
        _, controllers, group = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            own = Path(group.lstrip("/"))
            yield from ((root / controller if controllers else root) / folder for folder in (own, *own.parents))
