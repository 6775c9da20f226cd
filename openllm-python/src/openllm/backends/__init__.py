"""Finds a backend by name. Third parties add theirs to the entry point group `openllm.backends`."""

from importlib.metadata import EntryPoint, entry_points
from importlib.util import find_spec
from pathlib import Path

from openllm.backends.gguf_choice import gguf_backend
from openllm.extras import install_command
from openllm.store.folders import is_gguf
from openllm_core.backend import Backend, BackendFactory, ModelSpec
from openllm_core.engine_config import EngineConfig
from openllm_core.exceptions import MissingDependencyError, NotFoundError, UnsupportedError
from openllm_core.suggestions import did_you_mean

__all__ = ["backend_names", "default_backend", "load_backend", "require_backend"]

_GROUP = "openllm.backends"
_BUILT_IN = {
    "pt": "openllm.backends.pt.backend:PtBackend",
    "vllm": "openllm.backends.vllm.backend:VllmBackend",
    "ggml": "openllm.backends.ggml.backend:GgmlBackend",
    "ctranslate": "openllm.backends.ctranslate.backend:CTranslateBackend",
    "flax": "openllm.backends.keras.backend:FlaxBackend",
    "tf": "openllm.backends.keras.backend:TfBackend",
}
_EXTRA_MODULES = {
    "vllm": ("vllm",),
    "ggml": ("llama_cpp",),
    "ctranslate": ("ctranslate2",),
    "flax": ("keras_hub", "jax"),
    "tf": ("keras_hub", "tensorflow"),
}
_NO_MLC = "MLC has no usable release on PyPI, so there is no mlc backend: the nearest is ggml, with a GGUF file."


def backend_names() -> list[str]:
    return sorted(_entry_points())


def default_backend(path: Path | None = None, preferred: str | None = None) -> str:
    """The backend for a checkpoint when the user names none. `preferred` is its family's choice for this hardware."""
    if path is not None and is_gguf(path):
        return gguf_backend(path, EngineConfig())
    if preferred is None or preferred in ("pt", "ggml") or preferred not in _entry_points():
        return "pt"
    return preferred if _is_installed(preferred) else "pt"


def require_backend(name: str) -> EntryPoint:
    """Raise unless there is such a backend and its extra is installed."""
    known = _entry_points()
    if name not in known:
        if name == "mlc":
            raise UnsupportedError(_NO_MLC, param="backend")
        hint = did_you_mean(name, known) or f" Choose from {', '.join(sorted(known))}."
        raise NotFoundError(f"There is no backend named {name!r}.{hint}")
    if not _is_installed(name):
        raise MissingDependencyError(f"The {name} backend is not installed: run `{install_command(name)}`.")
    return known[name]


def load_backend(name: str | None, spec: ModelSpec) -> Backend:
    """The caller has run `preflight` on the settings."""
    name = name or default_backend(spec.files.path)
    entry = require_backend(name)
    try:
        factory: BackendFactory = entry.load()
    except ModuleNotFoundError as error:
        raise MissingDependencyError(f"The {name} backend needs the package {error.name}: install it.") from error
    return factory(spec)


def _is_installed(name: str) -> bool:
    return all(map(find_spec, _EXTRA_MODULES.get(name, ())))


def _entry_points() -> dict[str, EntryPoint]:
    built_in = [EntryPoint(name, target, _GROUP) for name, target in _BUILT_IN.items()]
    return {entry.name: entry for entry in (*entry_points(group=_GROUP), *built_in)}
