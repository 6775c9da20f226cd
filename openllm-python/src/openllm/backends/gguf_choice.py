"""Which of the two backends that read GGUF gets a file. Nothing heavy is imported until there is a file."""

import functools
from collections.abc import Collection
from importlib.util import find_spec
from pathlib import Path

from openllm.backends.gpu_support import usable_machine
from openllm.machine.devices import detect_machine
from openllm.machine.gpus import is_named
from openllm.store.contents import Stamp
from openllm_core.engine_config import EngineConfig
from openllm_core.exceptions import ModelLoadError, UnsupportedError

_ONLY_ON_PT = frozenset({"draft_model", "adapter_map", "runner", "disk_cache_size"})


def gguf_backend(path: Path | None, engine: EngineConfig, others: Collection[str] = ()) -> str:
    """`others` names what else the user has set. A file that is yet to be downloaded counts as one that `pt` runs."""
    if _ONLY_ON_PT & {*others, *engine.changed_fields()}:
        return "pt"
    is_installed = find_spec("llama_cpp") is not None
    if engine.device != ("cpu",) and (is_named(engine.device) or (is_installed and _has_gpu_for_ggml())):
        return "ggml"
    try:
        return "ggml" if path and why_not_on_pt(path) else "pt"
    except ModelLoadError:
        # llama.cpp may know what to make of a tensor that we miss. But nobody should compile it for a damaged file.
        return "ggml" if is_installed and path and _has_sound_header(path) else "pt"


def why_not_on_pt(path: Path) -> str | None:
    """As a clause. It raises if the file is damaged. A relative path is only the name of a file on the hub."""
    try:
        return _why_not_on_pt(path, Stamp.of(path)) if path.is_absolute() else None
    except OSError:  # That is for the store to report.
        return None


@functools.lru_cache(16)
def _why_not_on_pt(path: Path, stamp: Stamp) -> str | None:
    from openllm.models.gguf.reading import read_gguf
    from openllm.weights.gguf.file import GgufFile
    from openllm.weights.gguf.vocabulary import GgufVocabulary

    try:
        read_gguf(file := GgufFile(path))
        GgufVocabulary(file)
    except UnsupportedError as error:
        return str(error)
    return None


def _has_sound_header(path: Path) -> bool:
    from openllm.weights.gguf.file import GgufFile

    try:
        GgufFile(path)
    except ModelLoadError:
        return False
    return True


def _has_gpu_for_ggml() -> bool:
    return bool(usable_machine("ggml", detect_machine(), ()).gpus)
