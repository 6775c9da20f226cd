"""How many cores this process may really use."""

import math
import os
from pathlib import Path

import psutil

_CGROUP = Path("/sys/fs/cgroup")


def usable_cpus() -> int:
    """Physical cores within the affinity mask and the cgroup's quota. A second thread on a core only contends."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, int(min(allowed, psutil.cpu_count(logical=False) or allowed, cpu_quota())))


def cpu_quota(root: Path = _CGROUP, membership: Path = Path("/proc/self/cgroup")) -> float:
    """The tightest CPU limit of this process's cgroup and its ancestors, in cores."""
    limits = [_words(root / "cpu/cpu.cfs_quota_us") + _words(root / "cpu/cpu.cfs_period_us")]
    own = next((Path(line[4:]) for line in _words(membership) if line.startswith("0::/")), Path())
    limits += [_words(root / group / "cpu.max") for group in (own, *own.parents)]
    # "max" and "-1" both mean no limit.
    return min((int(limit[0]) / int(limit[1]) for limit in limits if limit and limit[0].isdigit()), default=math.inf)


def _words(path: Path) -> list[str]:
    return path.read_text().split() if path.exists() else []
