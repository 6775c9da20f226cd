"""The kind of hardware at hand, found without importing a tensor library."""

import os
from pathlib import Path

_DEVICE_FILES = {"nvidia.com/gpu": "nvidia[0-9]*", "amd.com/gpu": "kfd", "cloud-tpus.google.com/v2": "accel[0-9]*"}


def local_resource() -> str:
    """BentoML's name for this machine's accelerator, or `cpu`."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return "cpu"
    return next((resource for resource, pattern in _DEVICE_FILES.items() if any(Path("/dev").glob(pattern))), "cpu")
