"""Which GPUs `--device` names."""

from collections.abc import Sequence

from openllm_core.exceptions import GpuNotAvailableError


def select_gpus(visible: Sequence[str], device: Sequence[str]) -> tuple[str, ...]:
    """The visible GPUs that `device` names, each by its place among them, by its UUID or by the start of that."""
    if not device:
        return tuple(visible)
    if list(device) == ["cpu"]:
        return ()
    if not visible:
        raise GpuNotAvailableError(f"No GPU is visible for the device {device[0]!r}: leave out --device.")
    if "all" in device:
        return tuple(visible)
    return tuple(dict.fromkeys(_find_gpu(visible, name) for name in device))


def is_named(device: Sequence[str]) -> bool:
    """Whether the user chose the device. The server says `all` for whichever GPUs it found, so that is no choice."""
    return list(device) not in ([], ["all"])


def is_uuid(name: str) -> bool:
    return name.startswith(("GPU-", "MIG-"))


def _find_gpu(visible: Sequence[str], name: str) -> str:
    place = "0" if name == "cuda" else name.removeprefix("cuda:")
    if place.isdecimal() and int(place) < len(visible):
        return visible[int(place)]
    if is_uuid(name):
        if not any(map(is_uuid, visible)):  # The GPUs are known only by index, so the name is the driver's to check.
            return name
        if len(found := [gpu for gpu in visible if gpu.startswith(name)]) == 1:
            return found[0]
    raise GpuNotAvailableError(f"The device {name!r} is not a visible GPU: choose from 0 to {len(visible) - 1}.")
