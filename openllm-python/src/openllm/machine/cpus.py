"""How many cores this process may really use."""

import os

import psutil

from openllm.machine.cgroups import cpu_quota


def usable_cpus() -> int:
    """Physical cores within the affinity mask and the cgroup's quota. A second thread on a core only contends."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, int(min(allowed, psutil.cpu_count(logical=False) or allowed, cpu_quota())))
