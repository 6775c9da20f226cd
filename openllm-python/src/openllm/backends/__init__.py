"""Finds a backend by name. Third parties add theirs to the entry point group `openllm.backends`."""

from importlib.metadata import EntryPoint, entry_points
from importlib.util import find_spec
from pathlib import Path

from openllm.backends.preflight import check_checkpoint, check_options, is_gguf
from openllm_core.backend import Backend, BackendFactory, ModelSpec
from openllm_core.exceptions import MissingDependencyError, NotFoundError, UnsupportedError
from openllm_core.suggestions import did_you_mean

__all__ = ["backend_names", "default_backend", "load_backend", "require_backend"]

_GROUP = "openllm.backends"
_BUILT_IN = {
    "pt": "openllm.backends.pt:PtBackend",
    "ggml": "openllm.backends.ggml.backend:GgmlBackend",
    "ctranslate": "openllm.backends.ctranslate.backend:CTranslateBackend",
}
_EXTRAS = {"ggml": ("llama_cpp", "llama-cpp-python>=0.3.38,<0.4"), "ctranslate": ("ctranslate2", "ctranslate2>=4.9,<5")}
"""Each extra's module and requirement. The cure is not `openllm[extra]`, which on PyPI is another project's."""
_ABSENT = {
    "mlc": "MLC has no usable release on PyPI, so there is no mlc backend: the nearest is ggml, with a GGUF file.",
    "vllm": "OpenLLM has no vllm backend yet: use --backend pt, which batches requests and takes a GPU too.",
    "flax": "OpenLLM has no flax backend yet: use --backend pt, which reads the same checkpoints.",
    "tf": "OpenLLM has no tf backend yet: use --backend pt, which reads the same checkpoints.",
}


def backend_names() -> list[str]:
    return sorted(_entry_points())


def default_backend(path: Path | None = None, preferred: str | None = None) -> str:
    """The backend for a checkpoint when the user names none. `preferred` is its family's choice for this hardware."""
    if path is not None and is_gguf(path):
        return "ggml"
    if preferred is None or preferred in ("pt", "ggml") or preferred not in _entry_points():
        return "pt"
    return "pt" if _missing_requirement(preferred) else preferred


def require_backend(name: str) -> EntryPoint:
    """Raise unless there is such a backend and its extra is installed."""
    known = _entry_points()
    if name not in known:
        if name in _ABSENT:
            raise UnsupportedError(_ABSENT[name], param="backend")
        hint = did_you_mean(name, known) or f" Choose from {', '.join(sorted(known))}."
        raise NotFoundError(f"There is no backend named {name!r}.{hint}")
    if requirement := _missing_requirement(name):
        raise MissingDependencyError(f'The {name} backend is not installed: run `pip install "{requirement}"`.')
    return known[name]


def load_backend(name: str | None, spec: ModelSpec) -> Backend:
    name = name or default_backend(spec.files.path)
    entry = require_backend(name)
    others = {
        "draft_model": spec.draft,
        "adapter_map": spec.adapters,
        "load_model": spec.load_model,
        "import_kwargs": spec.loader_kwargs,
    }
    check_options(name, spec.engine, [option for option, value in others.items() if value])
    check_checkpoint(name, spec.files.path, spec.engine, has_own_loader=spec.load_model is not None)
    try:
        factory: BackendFactory = entry.load()
    except ModuleNotFoundError as error:
        raise MissingDependencyError(f"The {name} backend needs the package {error.name}: install it.") from error
    return factory(spec)


def _missing_requirement(name: str) -> str | None:
    module, requirement = _EXTRAS.get(name, ("", None))
    return requirement if module and find_spec(module) is None else None


def _entry_points() -> dict[str, EntryPoint]:
    built_in = [EntryPoint(name, target, _GROUP) for name, target in _BUILT_IN.items()]
    return {entry.name: entry for entry in (*entry_points(group=_GROUP), *built_in)}
