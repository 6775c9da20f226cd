"""Opens the `mmproj` of a GGUF model as one of the image towers, or says why it is none for that model."""

import math
import re
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import attrs
import numpy as np
from numpy.typing import NDArray

from openllm.models.description import Array, Encoder, Vector
from openllm.models.gguf.mmproj_forms import MMPROJ_FORMS, MmprojForm, Shape, Sources
from openllm.models.gguf.ollama import tower_within
from openllm.models.vision.description import Vision
from openllm.models.vision.families import read_vision
from openllm.weights.gguf.checkpoint import GgufCheckpoint, Span, View, check_type
from openllm.weights.gguf.file import GgufFile
from openllm.weights.gguf.header import Tensor, quoted
from openllm_core.exceptions import ModelLoadError, UnsupportedError

_IN_LAYER = re.compile(r".*?\.(?:layers|blocks)\.(\d+)\.(.*)")
_OF_SOUND = ("a.", "mm.a.")


class GgufTower(NamedTuple):
    vision: Vision
    open_checkpoint: Callable[[], GgufCheckpoint]
    num_bytes: int


def open_mmproj(model_path: Path, path: Path | None) -> GgufTower | None:
    """None if the model has neither an `mmproj` nor a tower in its own file. No weights are read.

    Whatever is wrong with the tower is an `UnsupportedError` in whole sentences, since the model can still serve text.
    """
    model = GgufFile(model_path)
    try:
        file = GgufFile(path) if path else model
        file = tower_within(file) or file
        return None if file is model else _read_tower(file, model)
    except UnsupportedError as error:
        raise UnsupportedError(f"The image tower in {path or model_path} cannot be used, since {error}.") from None
    except ModelLoadError as error:
        raise UnsupportedError(str(error)) from None


def _read_tower(file: GgufFile, model: GgufFile) -> GgufTower:
    sources = Sources(file, model)
    form, width = _find_form(file, model), model.get(sources.model_key("embedding_length"), int)
    if (own_width := sources.get("projection_dim", 0)) not in (0, width):
        raise UnsupportedError(f"it is for a model of width {own_width}, and this one has {width}")
    config, processor = form.configs(sources)
    config["text_config"] = {**config.get("text_config", {}), "hidden_size": width}
    vision = read_vision(config, processor, file.path)
    assert vision
    finder = _TensorFinder(_unswapped(file, vision.encoder.hidden_size), form, vision.encoder)
    return GgufTower(vision, partial(finder.checkpoint, config), finder.num_bytes)


def _find_form(file: GgufFile, model: GgufFile) -> MmprojForm:
    if file.get("general.architecture", str) != "clip":
        raise UnsupportedError("the file is no mmproj")
    if file.get("clip.has_vision_encoder", bool) is False or not any(name.startswith("v.") for name in file.tensors):
        raise UnsupportedError("the file has none")
    kind = file.get("clip.projector_type", str) or file.get("clip.vision.projector_type", str) or "mlp"
    if (form := MMPROJ_FORMS.get(kind)) is None:
        raise UnsupportedError(f"its projector is of the kind {quoted(kind)}, and not one of {', '.join(MMPROJ_FORMS)}")
    if (architecture := model.get("general.architecture", str) or "") not in form.architectures:
        raise UnsupportedError(f"it is for a {form.architectures[0]} model, and this one is {quoted(architecture)}")
    if file.get("clip.use_silu", bool):
        raise UnsupportedError("it has the key clip.use_silu")
    return form


def _unswapped(file: GgufFile, hidden_size: int) -> GgufFile:
    """Early converters gave a dense block's two matrices each other's names."""
    up = file.tensors.get("v.blk.0.ffn_up.weight")
    if up is None or up.shape[-1] == hidden_size:
        return file
    swap = partial(re.sub, r"\.ffn_(up|down)\.", lambda found: ".ffn_down." if found[1] == "up" else ".ffn_up.")
    return file.seen_as(file.metadata, {swap(name): tensor for name, tensor in file.tensors.items()})


class _TensorFinder:
    """Making one checks the name, the shape and the type of every tensor."""

    def __init__(self, file: GgufFile, form: MmprojForm, encoder: Encoder) -> None:
        self._file, self._form, self._encoder = file, form, encoder
        self._shapes = dict(encoder.tensor_shapes())
        self._shapes |= dict(self._biases())
        self._stored = {name: self._checked(name, shape) for name, shape in self._shapes.items()}
        known = {tensor.name for tensors in self._stored.values() for tensor in tensors}
        for tensor in file.tensors.values():
            if tensor.name not in known and not tensor.name.startswith(_OF_SOUND):
                raise UnsupportedError(f"it has the tensor {quoted(tensor.name)}")
        self.num_bytes = sum(tensor.num_bytes or 0 for tensors in self._stored.values() for tensor in tensors)

    def checkpoint(self, config: dict[str, Any]) -> GgufCheckpoint:
        """The few tensors that are not stored by their rows are read now."""
        whole = {*self._form.rearranged, *(each.tensor for each in self._encoder.find(Array))}
        whole |= {name for name, shape in self._shapes.items() if not shape}
        views = {name: _view(self._stored[name], shape) for name, shape in self._shapes.items() if name not in whole}
        for vector in self._encoder.find(Vector):
            if vector.offset:
                restore = partial(np.add, np.float32(-vector.offset))
                views[vector.tensor] = attrs.evolve(views[vector.tensor], restore=restore)
        return GgufCheckpoint(self._file, config, views, {name: self._read_whole(name) for name in whole})

    def _read_whole(self, name: str) -> NDArray[Any]:
        stored = [_view([tensor], tensor.shape).read(range(tensor.shape[0])) for tensor in self._stored[name]]
        rearrange, shape = self._form.rearranged.get(name), self._shapes[name]
        return (rearrange(stored, shape) if rearrange else stored[0]).reshape(shape)

    def _biases(self) -> Iterator[tuple[str, Shape]]:
        for module, (height, _) in self._encoder.linear_shapes().items():
            if any(name in self._file.tensors for name in self._stored_names(f"{module}.bias")):
                yield f"{module}.bias", (height,)

    def _stored_names(self, name: str) -> list[str]:
        in_layer = _IN_LAYER.fullmatch(name)
        prefix, name = (f"v.blk.{in_layer[1]}.", in_layer[2]) if in_layer else ("", name)
        module, _, kind = name.rpartition(".")
        names = self._form.names
        known, suffix = (names[name], "") if name in names else (names[module], f".{kind}")
        ways = [
            [f"{prefix}{part}{suffix}" for part in way] for way in ([(known,)] if isinstance(known, str) else known)
        ]
        return next((way for way in ways if way[0] in self._file.tensors), ways[-1])

    def _checked(self, name: str, shape: Shape) -> list[Tensor]:
        """Several share its values equally. A patch's kernel keeps its axes, and a single number gets one."""
        tensors, names = [], self._stored_names(name)
        for stored_name in names:
            if (tensor := self._file.tensors.get(stored_name)) is None:
                raise self._file.damaged(f"it lacks the tensor {stored_name}")
            is_kept = name not in self._form.rearranged and shape and len(tensor.shape) <= len(shape)
            has_size = len(names) * math.prod(tensor.shape) == math.prod(shape)
            if not has_size or (is_kept and tensor.shape[1:] != shape[1:]):
                raise UnsupportedError(f"its tensor {stored_name} has the shape {tensor.shape}, and {shape} would fit")
            check_type(tensor, shape if shape[1:] and name not in self._form.rearranged else tensor.shape)
            tensors.append(tensor)
        return tensors


def _view(tensors: list[Tensor], shape: Shape) -> View:
    height = shape[0] // len(tensors)
    return View(shape, tuple(Span(tensor, height, range(height)) for tensor in tensors))
