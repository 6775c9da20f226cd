"""Finds a backend by name. Third parties add theirs to the entry point group `openllm.backends`."""

import difflib
from importlib.metadata import EntryPoint, entry_points
from pathlib import Path

from openllm_core.backend import Backend, BackendFactory, ModelSpec
from openllm_core.exceptions import MissingDependencyError, NotFoundError

__all__ = ["backend_names", "default_backend", "load_backend"]

_GROUP = "openllm.backends"
_BUILT_IN = {"pt": "openllm.backends.pt:PtBackend"}


def backend_names() -> list[str]:
    return sorted(_entry_points())


def default_backend(path: Path | None = None, preferred: str | None = None) -> str:
    """The backend for a checkpoint when the user names none. `preferred` is its family's choice for this hardware."""
    if path is not None and path.suffix == ".gguf":
        return "ggml"
    return preferred if preferred is not None and preferred in _entry_points() else "pt"


def load_backend(name: str | None, spec: ModelSpec) -> Backend:
    name = name or default_backend(spec.files.path)
    known = _entry_points()
    if name not in known:
        near = difflib.get_close_matches(name, known, n=1)
        hint = f"Did you mean {near[0]}?" if near else f"Choose from {', '.join(sorted(known))}."
        raise NotFoundError(f"There is no backend named {name!r}. {hint}")
    try:
        factory: BackendFactory = known[name].load()
    except ModuleNotFoundError as error:
        raise MissingDependencyError(f"The {name} backend needs the package {error.name}: install it.") from error
    return factory(spec)


def _entry_points() -> dict[str, EntryPoint]:
    built_in = [EntryPoint(name, target, _GROUP) for name, target in _BUILT_IN.items()]
    return {entry.name: entry for entry in (*entry_points(group=_GROUP), *built_in)}
