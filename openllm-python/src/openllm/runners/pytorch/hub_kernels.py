"""Keeps libraries from fetching kernels from the hub and running them, which is remote code like any other.

transformers does so for the usual layers by default, for an implementation that `config.json` names, for some
quantised formats, and in some models' constructors. bitsandbytes does so when it is imported. No switch covers all.
"""

import contextlib
import threading
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NoReturn

from openllm.environment import variables_set
from openllm.patches import get_kernel_replaced
from openllm_core.exceptions import UnsupportedError
from openllm_core.json_files import read_json

_BUILT_IN = {
    "attn_implementation": (None, "eager", "sdpa", "flex_attention"),
    "experts_implementation": (None, "auto", "eager", "batched_mm", "grouped_mm"),
}
_CURE = "If you trust it, pass --trust-remote-code."
_lock = threading.RLock()


@contextlib.contextmanager
def hub_kernels_allowed(trust_remote_code: bool) -> Iterator[None]:
    """Around whatever builds a model or first runs it. Afterwards the program's own use of them is as before."""
    with _lock, contextlib.ExitStack() as restore:
        if not trust_remote_code:
            restore.enter_context(variables_set({"USE_HUB_KERNELS": "NO"}))
            restore.enter_context(get_kernel_replaced(_refuse))
        yield


def built_in_implementations(checkpoint: Path) -> dict[str, None]:
    """Loader keywords that set aside a checkpoint's wish for other kernels. The model computes the same without."""
    stored = read_json(checkpoint / "config.json")
    return {name: None for name, built_in in _BUILT_IN.items() if _asks_for_other(stored, name, built_in)}


def check_loader_options(options: Mapping[str, Any]) -> None:
    """Refuse the keywords that transformers would drop, or act on only once a request comes."""
    asked = [name for name in ("use_kernels", "kernel_config", "allow_all_kernels") if options.get(name)]
    if _asks_for_other(options, name := "experts_implementation", _BUILT_IN[name]):
        asked.append(name)
    if asked:
        raise UnsupportedError(f"{asked[0]} runs code from the hub. {_CURE}", param="trust_remote_code")


def _asks_for_other(config: Mapping[str, Any], name: str, built_in: tuple[str | None, ...]) -> bool:
    return any(
        value not in built_in if name in key else isinstance(value, dict) and _asks_for_other(value, name, built_in)
        for key, value in config.items()
    )


def _refuse(repo_id: str, *_: object, **__: object) -> NoReturn:
    # At this error, which means that a kernel has no build for the machine, callers fall back to torch if they can.
    raise FileNotFoundError(f"The kernel {repo_id} is code from the hub. {_CURE}")
