"""A checkpoint's tensors under the names that a model's description has, with each expert's as modules of their own."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

import attrs
from numpy.typing import NDArray

_TEXT_MODEL = re.compile(r"^(model\.)?(language|text)_model\.(model\.)?")
_TEXT_MODULES = (
    "lm_head",
    "model.embed_tokens.",
    "model.norm.",
    "model.layers.",
    "model.per_layer_model_projection",
    "model.hyper_connection_mixer",
)
_STACKED = re.compile(r"(.*\.experts)\.(gate_up|up|down)_proj(|_bias|_blocks|_scales)")
_TENSORS = {"": "weight", "_bias": "bias", "_blocks": "blocks", "_scales": "exponents"}
_MOST_EXPERTS = 4096
_KEPT_TENSORS = 3
"""An expert's weights, scales and bias are read by turns."""


class Tensors(Protocol):
    @property
    def shapes(self) -> Mapping[str, tuple[int, ...]]: ...

    def read(self, name: str, rows: slice = ...) -> NDArray[Any]: ...


@attrs.frozen
class Naming:
    renames: Mapping[str, str] = {}
    """Each replaces whole words of a dotted name, in turn."""
    interleaves_experts: bool = False
    """Whether stacked experts lie as [expert, input, output], with the gate's outputs and the up's by turns."""
    is_multimodal: bool = False
    """Whether the text model lies within a larger one."""

    def rename(self, name: str) -> str | None:
        """None for what is no part of the text model."""
        # An adapter that was trained on the text model alone has that model's own names.
        if self.is_multimodal and not (_TEXT_MODEL.match(name) or name.startswith(_TEXT_MODULES)):
            return None
        name = "." + _TEXT_MODEL.sub("model.", name).replace("model.lm_head", "lm_head") + "."
        for old, new in self.renames.items():
            name = name.replace(f".{old}.", f".{new}.")
        return name[1:-1]


class _Source(NamedTuple):
    name: str
    expert: int | None = None
    rows: slice = slice(None)
    is_transposed: bool = False


class NamedTensors:
    def __init__(self, stored: Tensors, naming: Naming) -> None:
        self.shapes: dict[str, tuple[int, ...]] = {}
        self._stored, self._naming = stored, naming
        self._sources: dict[str, _Source] = {}
        self._experts: dict[tuple[str, int], NDArray[Any]] = {}
        for name, shape in stored.shapes.items():
            if (new_name := naming.rename(name)) is None:
                continue
            if (match := _STACKED.fullmatch(new_name)) and len(shape) > 1 and 0 < shape[0] <= _MOST_EXPERTS:
                self._unstack(name, shape, *match.groups())
            else:
                self.shapes[new_name], self._sources[new_name] = shape, _Source(name)

    def read(self, name: str, rows: slice = slice(None)) -> NDArray[Any]:
        stored_name, expert, own_rows, is_transposed = self._sources.get(name, _Source(name))
        if expert is None:
            return self._stored.read(stored_name, rows)
        if (key := (stored_name, expert)) not in self._experts:  # An expert is asked for slab by slab.
            if len(self._experts) == _KEPT_TENSORS:
                del self._experts[next(iter(self._experts))]
            self._experts[key] = self._stored.read(stored_name, slice(expert, expert + 1))[0]
        return (self._experts[key].T if is_transposed else self._experts[key])[own_rows][rows]

    def _unstack(self, name: str, shape: tuple[int, ...], prefix: str, kind: str, suffix: str) -> None:
        is_transposed = self._naming.interleaves_experts and not suffix
        height, *rest = shape[:0:-1] if is_transposed else shape[1:]
        if kind != "gate_up":
            parts = {kind: slice(None)}
        elif self._naming.interleaves_experts:
            parts = {"gate": slice(0, None, 2), "up": slice(1, None, 2)}
        else:
            parts = {"gate": slice(height // 2), "up": slice(height // 2, None)}
        for expert in range(shape[0]):
            for part, rows in parts.items():
                new_name = f"{prefix}.{expert}.{part}_proj.{_TENSORS[suffix]}"
                self.shapes[new_name] = (len(range(height)[rows]), *rest)
                self._sources[new_name] = _Source(name, expert, rows, is_transposed)
