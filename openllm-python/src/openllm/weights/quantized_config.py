"""What a quantised checkpoint says of itself, and whether our kernels can run it. Nothing heavy is imported."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NoReturn

import attrs

from openllm_core.exceptions import UnsupportedError
from openllm_core.json_files import read_json

_TITLES = {"gptq": "GPTQ", "awq": "AWQ", "squeezellm": "SqueezeLLM"}
METHODS = tuple(_TITLES)
AT_LOAD = ("int8", "int4")
"""The values of --quantize that need no special checkpoint."""

# Older tools wrote a file of their own, without the method's name. One of its fields tells it from other tools' files.
_OWN_FILES = {
    "gptq": ("quantize_config.json", "bits"),
    "awq": ("quant_config.json", "w_bit"),
    "squeezellm": ("quant_config.json", "wbits"),
}
_SYNONYMS = {
    "w_bit": "bits",
    "wbits": "bits",
    "q_group_size": "group_size",
    "version": "format",
    "checkpoint_format": "format",
}
_FORMATS = {"gptq": ("gptq", "gptq_v2"), "awq": ("gemm",), "squeezellm": ("squeezellm",)}
_BITS = {"gptq": (4, 8), "awq": (4,), "squeezellm": (4,)}
_GROUP_MULTIPLE = 32
_WHOLE_ROW = -1


@attrs.frozen
class Quantization:
    """`bits` and `group_size` are the usual ones. A module may have its own, which its tensors' shapes tell."""

    method: str
    format: str
    bits: int
    group_size: int


@attrs.frozen
class SmallFloats:
    """Weights in FP8, or experts in MXFP4."""

    format: str
    block: tuple[int, int] = (128, 128)
    """The outputs and inputs that share a scale, if the scales are by block."""


def checkpoint_method(folder: Path) -> str | None:
    """The name of whatever quantised this checkpoint, be it one that we run or not."""
    return str(_settings(folder).get("quant_method") or "").lower() or None


def read_quantization(folder: Path) -> Quantization | None:
    """None unless the checkpoint is GPTQ, AWQ or SqueezeLLM. A kind that the kernels cannot hold exactly is refused."""
    method, settings = checkpoint_method(folder), _settings(folder)
    if method not in METHODS:
        return None
    settings = {"bits": 4, "group_size": 128} | settings
    format = _format(method, settings)
    if format not in _FORMATS[method]:
        _refuse(method, f"the {format} format", " or ".join(_FORMATS[method]))
    if settings.get("pack_dtype", "int32") != "int32":
        _refuse(method, f"pack_dtype {settings['pack_dtype']}", "int32")
    for name in ("rotation", "adapter"):
        if settings.get(name):
            _refuse(method, f"the setting {name}", "none")
    for module_settings in (settings, *(settings | own for own in _overrides(settings))):
        _check_grid(method, module_settings["bits"], module_settings["group_size"])
    return Quantization(method, format, settings["bits"], settings["group_size"])


def read_small_floats(folder: Path) -> SmallFloats | None:
    """None unless the fused runner can hold the checkpoint's FP8 or MXFP4 weights as they are."""
    method, settings = checkpoint_method(folder), _settings(folder)
    if method == "mxfp4":
        return SmallFloats(method)
    if method == "compressed-tensors":
        groups = [
            _normalized(_normalized(group).get("weights"))
            for group in _normalized(settings.get("config_groups")).values()
        ]
        is_fp8 = groups and all((group.get("type"), group.get("num_bits")) == ("float", 8) for group in groups)
        is_dense = _normalized(settings.get("sparsity_config")).get("format", "dense") == "dense"
        blocks = [group["block_structure"] for group in groups if "block_structure" in group] or [None]
        if not is_fp8 or not is_dense or settings.get("transform_config") or blocks.count(blocks[0]) < len(blocks):
            return None
        block = blocks[0]
    elif method in ("fp8", "fbgemm_fp8"):
        block = settings.get("weight_block_size")
    else:
        return None
    match block:
        case None:
            return SmallFloats("fp8")
        case [int(rows), int(columns)] if min(rows, columns) > 0:
            return SmallFloats("fp8", (rows, columns))
    return None


def check_quantize(folder: Path, quantize: str | None, *, on_gpu: bool = False) -> Quantization | None:
    """Hold the pt backend's --quantize against the checkpoint, whose weights need not be there yet."""
    method = checkpoint_method(folder)
    if method and quantize not in (None, method):
        raise UnsupportedError(f"The checkpoint is already quantised by {method}. Omit --quantize.", param="quantize")
    if quantize in METHODS and not method:
        source = f"take one with {_TITLES[quantize]} in its name from the hub, make one with GPTQModel"
        raise UnsupportedError(
            f"--quantize {quantize} needs a checkpoint that was quantised that way: "
            f"{'take a dense 4-bit one' if quantize == 'squeezellm' else source}, or use --quantize int4 on this one.",
            param="quantize",
        )
    if quantize not in (None, method, *AT_LOAD):
        choices = ", ".join((*AT_LOAD, *METHODS))
        raise UnsupportedError(f"--quantize takes one of {choices}, not {quantize!r}.", param="quantize")
    if on_gpu and method in METHODS:
        cure = "--device cpu" if method == "squeezellm" else "--backend vllm, or --device cpu"
        message = f"The pt backend runs {_TITLES[method]} checkpoints on a CPU only: use {cure}."
        raise UnsupportedError(message, param="backend")
    return read_quantization(folder)


def _settings(folder: Path) -> dict[str, Any]:
    settings = _normalized(read_json(folder / "config.json").get("quantization_config"))
    for method, (name, telltale) in _OWN_FILES.items():
        if telltale in (own := read_json(folder / name)):
            merged = {"quant_method": method} | _normalized(own)
            if not settings or settings.get("quant_method", merged["quant_method"]) == merged["quant_method"]:
                return merged | settings
    return settings


def _normalized(stored: object) -> dict[str, Any]:
    items = stored.items() if isinstance(stored, dict) else ()
    return {_SYNONYMS.get(name) or name: value for name, value in items if value is not None}


def _format(method: str, settings: Mapping[str, Any]) -> str:
    if settings.get("is_marlin_format"):
        return "marlin"
    if settings.get("backend") == "llm-awq":
        return "llm-awq"
    return str(settings.get("format", _FORMATS[method][0])).lower()


def _overrides(settings: Mapping[str, Any]) -> list[dict[str, Any]]:
    """GPTQModel's settings for single modules. A pattern that starts with "-:" leaves its modules unquantised."""
    return [_normalized(own) for pattern, own in _normalized(settings.get("dynamic")).items() if pattern[:2] != "-:"]


def _check_grid(method: str, bits: object, group_size: object) -> None:
    if bits not in _BITS[method]:
        _refuse(method, f"{bits!r} bits", " or ".join(map(str, _BITS[method])))
    is_multiple = isinstance(group_size, int) and group_size > 0 and group_size % _GROUP_MULTIPLE == 0
    if not is_multiple and group_size != _WHOLE_ROW:
        _refuse(method, f"group_size {group_size!r}", f"a multiple of {_GROUP_MULTIPLE}, or {_WHOLE_ROW}")


def _refuse(method: str, found: str, wanted: str) -> NoReturn:
    raise UnsupportedError(
        f"The pt backend cannot run this {_TITLES[method]} checkpoint, which has {found}: take one with {wanted}, "
        "or use --quantize int4 on the unquantised model.",
        param="model",
    )
