"""What Ollama tells of a model's files, read from their headers."""

import contextlib
import functools
import math
from pathlib import Path
from typing import Any, NamedTuple

from typing_extensions import TypedDict

from openllm.server.catalog.offers import OfferedModel
from openllm_core.exceptions import OpenLLMException
from openllm_core.json_files import read_json

_SIZES = {
    "embedding_length": "hidden_size",
    "block_count": "num_hidden_layers",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
}
"""GGUF's keys, and those of config.json."""
_FLOATS = {"bfloat16": "BF16", "float16": "F16", "float32": "F32"}


class Details(TypedDict):
    parent_model: str
    format: str
    family: str
    families: list[str]
    parameter_size: str
    quantization_level: str


class TensorShape(TypedDict):
    name: str
    type: str
    shape: list[int]


class _Facts(NamedTuple):
    family: str = ""
    num_parameters: int = 0
    precision: str = ""
    sizes: tuple[tuple[str, object], ...] = ()


def details_of(model: OfferedModel) -> Details:
    facts = _read_facts(model.path, model.tag)
    return {
        "parent_model": "",
        "format": model.tag.partition("-")[0],
        "family": facts.family,
        "families": [facts.family] if facts.family else [],
        "parameter_size": _rounded(facts.num_parameters) if facts.num_parameters else "",
        "quantization_level": str(model.keywords.get("quantize") or facts.precision),
    }


def model_info(model: OfferedModel, context_length: int) -> dict[str, Any]:
    """Under GGUF's keys, whatever the format."""
    facts = _read_facts(model.path, model.tag)
    sizes = {"context_length": context_length, **{key: size for key, size in facts.sizes if isinstance(size, int)}}
    general = {"general.architecture": facts.family, "general.parameter_count": facts.num_parameters}
    return general | {f"{facts.family}.{key}": size for key, size in sizes.items()}


def tensors_of(path: Path) -> list[TensorShape]:
    """A pickle lists none, since it would have to be read whole."""
    import gguf
    from safetensors import safe_open

    from openllm.weights.gguf.file import GgufFile

    if path.is_file():
        types = {kind.value: kind.name for kind in gguf.GGMLQuantizationType}
        return [
            {"name": each.name, "type": types.get(each.type_id, "unknown"), "shape": list(reversed(each.shape))}
            for each in GgufFile(path).tensors.values()
        ]
    tensors: list[TensorShape] = []
    for file in _safetensors_in(path):
        with safe_open(file, "numpy") as opened:
            parts = {name: opened.get_slice(name) for name in opened.keys()}  # noqa: SIM118 (it is no mapping)
            tensors += [{"name": name, "type": it.get_dtype(), "shape": it.get_shape()} for name, it in parts.items()]
    return tensors


def _safetensors_in(folder: Path) -> list[Path]:
    from openllm.weights.tensor_files import weight_files

    return [file for file in weight_files(folder) if file.suffix == ".safetensors"]


@functools.lru_cache(maxsize=1024)
def _read_facts(path: Path, tag: str) -> _Facts:
    """The `tag` tells the versions at one path apart. A damaged model is still listed, and its requests say why."""
    from safetensors import SafetensorError

    facts = _Facts()
    with contextlib.suppress(OpenLLMException, OSError, SafetensorError):
        facts = _gguf_facts(path) if path.is_file() else _folder_facts(path)
        if path.is_file() or facts.precision in ("", *_FLOATS.values()):  # Other tensors pack several to a number.
            facts = facts._replace(num_parameters=sum(math.prod(each["shape"]) for each in tensors_of(path)))
    return facts


def _gguf_facts(path: Path) -> _Facts:
    import gguf

    from openllm.weights.gguf.file import GgufFile

    file = GgufFile(path)
    family = file.get("general.architecture", str) or ""
    types = {kind.value: kind.name.removeprefix("MOSTLY_").removeprefix("ALL_") for kind in gguf.LlamaFileType}
    file_type = file.get("general.file_type", int)
    sizes = tuple((key, file.metadata.get(f"{family}.{key}")) for key in _SIZES)
    return _Facts(family, 0, "" if file_type is None else types.get(file_type, ""), sizes)


def _folder_facts(folder: Path) -> _Facts:
    config = read_json(folder / "config.json")
    text = config["text_config"] if isinstance(config.get("text_config"), dict) else config
    match config:
        case {"quantization_config": {"quant_method": str(method)}}:
            precision = method.upper()
        case _:
            precision = _FLOATS.get(str(config.get("dtype") or config.get("torch_dtype")), "")
    return _Facts(
        str(config.get("model_type", "")), 0, precision, tuple((k, text.get(own)) for k, own in _SIZES.items())
    )


def _rounded(count: int) -> str:
    unit, letter = next((pair for pair in ((1e9, "B"), (1e6, "M")) if count >= pair[0]), (1e3, "K"))
    return f"{count / unit:.1f}{letter}"
