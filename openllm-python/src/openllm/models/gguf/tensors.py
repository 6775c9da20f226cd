"""Finds each tensor of a description in a GGUF file, and says how to undo what the converter did to it."""

import math
import re
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import attrs
import numpy as np
from numpy.typing import NDArray

from openllm.models.description import (
    EMBEDDING,
    HEAD,
    LAYER_EMBEDDING,
    Architecture,
    Attention,
    Convolution,
    DeltaNet,
    Integers,
    NgramEmbedding,
    Product,
    Recurrence,
    Vector,
)
from openllm.models.gguf.form import USUAL_MERGES, USUAL_NAMES, GgufForm
from openllm.models.gguf.metadata import Metadata
from openllm.weights.gguf.checkpoint import Indices, Span, View, check_type
from openllm.weights.gguf.header import Tensor, quoted
from openllm_core.exceptions import UnsupportedError

_MOST_VIEWS = 2**19
"""The largest mixtures have a third of this."""
_IN_LAYER = re.compile(r"model\.layers\.(\d+)\.(.*)")
_IN_BLOCK = re.compile(r"(blk\.(\d{1,9})\.|)(.*?)(\.weight|\.bias|)", re.S)


class _Wanted(NamedTuple):
    name: str
    """With `{}` for an expert's number."""
    shape: tuple[int, ...]
    num_experts: int = 0
    is_optional: bool = False


class TensorFinder:
    def __init__(self, metadata: Metadata, form: GgufForm, architecture: Architecture) -> None:
        self._metadata, self._form, self._architecture = metadata, form, architecture
        self._stored = metadata.file.tensors
        self._names = {**USUAL_NAMES, **form.names}
        self._merges = {**USUAL_MERGES, **form.merges}
        self._wanted = list(self._list_wanted())
        self._heights = {name: each.shape[0] for each in self._wanted for name in self._stored_names(each.name)}

    def views(self) -> dict[str, View]:
        self._refuse_unknown()
        views: dict[str, View] = {}
        for wanted in self._wanted:
            views |= self._views_of(wanted)
            if len(views) > _MOST_VIEWS:
                raise self._metadata.file.damaged("it claims more experts than any model has")
        for name, changes in self._changes():
            for tensor in filter(views.__contains__, (name, f"{name}.weight", f"{name}.bias")):
                views[tensor] = attrs.evolve(views[tensor], **changes)
        return views

    def constants(self) -> dict[str, NDArray[Any]]:
        """A tensor would round these, so they are among the keys."""
        found = {}
        for each in self._architecture.find(Integers):
            key = str(self._names[_IN_LAYER.sub(r"\2", each.tensor)])
            found[each.tensor] = self._metadata.integers(key).astype(np.int64)
            if len(found[each.tensor]) != each.size:
                raise self._metadata.file.damaged(f"its {key} should have {each.size} numbers")
        return found

    def _list_wanted(self) -> Iterator[_Wanted]:
        model = self._architecture
        tables = dict.fromkeys([EMBEDDING] if model.is_tied else [EMBEDDING, HEAD], model.hidden_size)
        if model.layer_embedding_size:
            tables[LAYER_EMBEDDING] = len(model.layers) * model.layer_embedding_size
        yield from (_Wanted(f"{module}.weight", (model.vocab_size, width)) for module, width in tables.items())
        for ngrams in model.find(NgramEmbedding):
            stored = self._stored.get(self._stored_names(name := f"{ngrams.table}.weight")[0])
            yield _Wanted(name, (stored.shape[0] or 1 if stored else 1, ngrams.projection.depth // ngrams.sizes.size))
        yield from (_Wanted(vector.tensor, (vector.size,)) for vector in dict.fromkeys(model.find(Vector)))
        modules = [_Wanted(module, shape) for module, shape in model.linear_shapes().items()]
        modules += [
            _Wanted(each.module, (each.num_channels, 1, each.size)) for each in model.find(Convolution) if each.module
        ]
        for product in model.find(Product):
            parts = product.parts if product.num_experts else ()
            modules += [_Wanted(module, (len(rows), product.depth), product.num_experts) for module, rows in parts]
        for module, shape, num_experts, _ in modules:
            yield _Wanted(f"{module}.weight", shape, num_experts)
            yield _Wanted(f"{module}.bias", shape[:1], num_experts, is_optional=True)

    def _stored_names(self, name: str) -> list[str]:
        in_layer = _IN_LAYER.fullmatch(name)
        prefix, name = (f"blk.{in_layer[1]}.", in_layer[2]) if in_layer else ("", name)
        module, _, kind = name.rpartition(".")
        known, suffix = (self._names[name], "") if name in self._names else (self._names[module], f".{kind}")
        if isinstance(known, str):
            return [f"{known[1:]}{suffix}" if known.startswith("/") else f"{prefix}{known}{suffix}"]
        parts = next((way for way in known if f"{prefix}{way[0]}.weight" in self._stored), known[0])
        return [f"{prefix}{part}{suffix}" for part in parts]

    def _refuse_unknown(self) -> None:
        unused = [f"{module}.weight" for module in self._architecture.unused if _IN_LAYER.fullmatch(module)]
        known = {*self._heights, *self._metadata.used_tensors, *(self._stored_names(name)[0] for name in unused)}
        known |= {merged[0] for name in self._heights.keys() - self._stored.keys() if (merged := self._merged(name))}
        for name in self._stored:
            block = _words(name)[1]
            if name not in known and not (
                block and self._metadata.num_layers <= int(block) < self._metadata.num_blocks
            ):
                raise UnsupportedError(f"it has the tensor {quoted(name)}")

    def _merged(self, name: str) -> tuple[str, list[str]] | None:
        """The tensor that holds this one among others, and all that it holds."""
        prefix, _, module, suffix = _words(name)
        for whole, parts in self._merges.items():
            if module in parts and f"{prefix}{whole}{suffix}" in self._stored:
                names = (f"{prefix}{part}{suffix}" for part in parts)
                return f"{prefix}{whole}{suffix}", [each for each in names if each in self._heights]
        return None

    def _views_of(self, wanted: _Wanted) -> dict[str, View]:
        names, (height, *rest) = self._stored_names(wanted.name), wanted.shape
        if missing := [name for name in names if name not in self._stored and not self._merged(name)]:
            if wanted.is_optional and missing == names:
                return {}
            raise self._metadata.file.damaged(f"it lacks the tensor {missing[0]}")
        if len(names) > 1:  # Each has as many rows as it has, so long as they add up.
            heights = [math.prod(self._stored[name].shape) // math.prod(rest) for name in names]
            if sum(heights) != height or 0 in heights:
                raise self._metadata.file.damaged(f"its tensors {' and '.join(names)} do not have {height} rows in all")
            spans = (
                Span(self._checked(name, (each, *rest)), each, range(each))
                for name, each in zip(names, heights, strict=True)
            )
            return {wanted.name: View(wanted.shape, tuple(spans))}
        (name,) = names
        name, parts = (name, [name]) if name in self._stored else self._merged(name) or (name, [])
        start = sum(self._heights[part] for part in parts[: parts.index(names[0])])
        stride, count = sum(self._heights[part] for part in parts), wanted.num_experts or 1
        tensor = self._checked(name, (stride, *rest), count)
        rows = (range(start + expert * stride, start + expert * stride + height) for expert in range(count))
        return {
            wanted.name.format(expert): View(wanted.shape, (Span(tensor, count * stride, own),))
            for expert, own in enumerate(rows)
        }

    def _checked(self, name: str, shape: tuple[int, ...], count: int = 1) -> Tensor:
        """The converter adds and drops axes of one, and cuts some vectors into groups."""
        tensor, whole = self._stored[name], (count, *shape)
        is_vector = len(shape) == count == 1 and math.prod(tensor.shape) == shape[0]
        if not is_vector and [size for size in tensor.shape if size != 1] != [size for size in whole if size != 1]:
            expected = whole if count > 1 else shape
            raise self._metadata.file.damaged(f"its tensor {name} has the shape {tensor.shape}, not {expected}")
        check_type(tensor, shape)
        return tensor

    def _changes(self) -> Iterator[tuple[str, dict[str, Any]]]:
        """By tensor or module, fields of its views. Shapes have been checked by now, so no order is absurdly long."""
        model = self._architecture
        for vector in model.find(Vector):
            if vector.offset:
                yield vector.tensor, {"restore": partial(np.add, np.float32(-vector.offset))}
        for recurrence in model.find(Recurrence):
            yield recurrence.log_rates.tensor, {"restore": _log_rates}
        for mixer in model.find(Attention) if self._form.pairs_neighbours else ():
            for part in mixer.qkv.parts[:2]:
                yield part.module, {"rows": _swapped(len(part.rows) // mixer.head_size, mixer.head_size // 2, 2, 1)}
        for net in model.find(DeltaNet) if self._form.tiles_value_heads else ():
            if net.recurrence.num_heads != net.recurrence.num_key_heads:
                yield from _untiled(net.recurrence)


def _words(name: str) -> tuple[str, ...]:
    """A stored name's block with its dots, that block's number, the module and the suffix."""
    match = _IN_BLOCK.fullmatch(name)
    assert match
    return match.groups("")


def _log_rates(stored: NDArray[np.float32]) -> NDArray[np.float32]:
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.log(-stored)


def _swapped(outer: int, first: int, second: int, inner: int) -> Indices:
    """Where each index lies in what is stored as [outer, first, second, inner], once the middle axes are swapped."""
    return np.arange(outer * first * second * inner).reshape(outer, first, second, inner).swapaxes(1, 2).ravel()


def _untiled(net: Recurrence) -> Iterator[tuple[str, dict[str, Any]]]:
    heads, values = (
        _swapped(1, net.num_heads // net.num_key_heads, net.num_key_heads, size) for size in (1, net.value_size)
    )
    num_others = net.convolution.num_channels - len(values)
    channels = np.concatenate([np.arange(num_others), num_others + values])
    gates, inputs = net.projection.parts
    yield gates.module, {"rows": values}
    yield from ((module, {"rows": channels}) for module in (inputs.module, net.convolution.module or ""))
    by_head = [*(part.module for part in net.steps.parts), net.step_biases.tensor, net.log_rates.tensor]
    yield from ((name, {"rows": heads}) for name in by_head)
    yield f"{net.out.parts[0].module}.weight", {"columns": values}
