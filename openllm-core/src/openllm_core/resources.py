"""The kind of hardware at hand, found without importing a tensor library."""

import os
from pathlib import Path

_DEVICE_FILES = {"nvidia.com/gpu": "nvidia[0-9]*", "amd.com/gpu": "kfd", "cloud-tpus.google.com/v2": "accel[0-9]*"}
_DEV = Path("/dev")
_WSL_LIBRARIES = Path("/usr/lib/wsl/lib")


def local_resource() -> str:
    """BentoML's name for this machine's accelerator, or `cpu`."""
    if _are_gpus_hidden():
        return "cpu"
    # WSL has one device for every make of GPU, and mounts their libraries. A container has the device alone.
    if any(_DEV.glob("dxg")) and (not _WSL_LIBRARIES.is_dir() or any(_WSL_LIBRARIES.glob("libcuda.so*"))):
        return "nvidia.com/gpu"
    return next((resource for resource, pattern in _DEVICE_FILES.items() if any(_DEV.glob(pattern))), "cpu")


def has_gpu_driver() -> bool:
    """Whether NVIDIA's or AMD's driver may be there, on Linux, under WSL or on Windows."""
    files = [_DEV / "nvidiactl", _DEV / "dxg", _DEV / "kfd", Path("C:/Windows/System32/nvcuda.dll")]
    return not _are_gpus_hidden() and any(file.exists() for file in files)


def _are_gpus_hidden() -> bool:
    return os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
