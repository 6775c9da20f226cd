"""Opens a GGUF file as a checkpoint of one of the families, or says why it is none."""

from pathlib import Path
from typing import NamedTuple

import attrs

from openllm.models.description import Architecture
from openllm.models.families import FAMILIES
from openllm.models.gguf.form import GgufForm
from openllm.models.gguf.metadata import Metadata
from openllm.models.gguf.ollama import has_tower, text_within
from openllm.models.gguf.tensors import TensorFinder
from openllm.models.reading import read_architecture
from openllm.weights.gguf.checkpoint import GgufCheckpoint
from openllm.weights.gguf.file import GgufFile
from openllm.weights.gguf.header import quoted
from openllm_core.exceptions import ModelLoadError, UnsupportedError

FORMS = {model_type: family.gguf for model_type, family in FAMILIES.items() if family.gguf}


class GgufModel(NamedTuple):
    checkpoint: GgufCheckpoint
    architecture: Architecture
    warnings: list[str]


def open_gguf(path: Path) -> GgufModel:
    return read_gguf(GgufFile(path))


def read_gguf(file: GgufFile) -> GgufModel:
    """No weights are read. An `UnsupportedError` gives its reason as a clause."""
    try:
        return _read_model(text_within(file))
    except UnsupportedError as error:
        if has_tower(file) or file.get("general.architecture", str) == "gptoss":
            # llama.cpp does not load these either, so nobody should be sent to compile it.
            raise ModelLoadError(
                f"{file.path} is in a form that only Ollama reads, and {error}: get a GGUF file of the model that was "
                "made for llama.cpp, or its original checkpoint."
            ) from None
        raise


def _read_model(file: GgufFile) -> GgufModel:
    model_type, form, metadata = _find_form(file)
    config = {"model_type": model_type, **form.config(metadata)}
    architecture = read_architecture(config, file.path)
    finder = TensorFinder(metadata, form, architecture)
    constants = finder.constants()
    metadata.check_all_read()
    checkpoint = GgufCheckpoint(file, config, finder.views(), constants)
    naming = attrs.evolve(architecture.naming, is_multimodal=form.may_be_multimodal)
    return GgufModel(checkpoint, attrs.evolve(architecture, naming=naming), metadata.warnings)


def _find_form(file: GgufFile) -> tuple[str, GgufForm, Metadata]:
    if (name := file.get("general.architecture", str)) is None:
        raise file.damaged("it lacks the key general.architecture")
    if (kind := "mmproj" if name == "clip" else file.get("general.type", str)) in ("adapter", "mmproj", "imatrix"):
        raise ModelLoadError(f"{file.path} holds an {kind}, and no language model: give the model's own file.")
    if forms := {model_type: form for model_type, form in FORMS.items() if name in form.architectures}:
        metadata = Metadata(file, name)
        for model_type, form in forms.items():
            if form.applies(metadata):
                return model_type, form, metadata
    raise UnsupportedError(f"its architecture is {quoted(name)}")
