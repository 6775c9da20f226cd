"""Read a PEFT adapter's folder. Plain LoRA becomes NumPy matrices, which need neither PEFT nor torch."""

import hashlib
import io
import json
import math
import pickle
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import attrs
import numpy as np
import safetensors
from numpy.typing import NDArray

from openllm_core.exceptions import ModelLoadError

_WEIGHT_FILES = ("adapter_model.safetensors", "adapter_model.bin")
_LORA_WEIGHT = re.compile(r"base_model\.model\.(?P<module>.+)\.lora_[AB]\.weight")
_FLOAT_TYPES = {"F64": "<f8", "F32": "<f4", "F16": "<f2"}

# PEFT gains options with every release. One that is set and is not listed here may change what the adapter computes.
# `fan_in_fan_out` describes the base weight alone: A and B are stored the same way with it and without.
_PLAIN_LORA_OPTIONS = frozenset(
    {"peft_type", "peft_version", "task_type", "auto_mapping", "base_model_name_or_path", "revision", "inference_mode"}
    | {"r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern", "fan_in_fan_out", "bias"}
    | {"target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"}
    | {"lora_dropout", "init_lora_weights", "eva_config", "megatron_core", "qalora_group_size", "runtime_config"}
)
# The other ways to start a LoRA (PiSSA, OLoRA, LoftQ, ...) subtract from the base weights, again at every load.
_INITS_THAT_KEEP_THE_BASE = (True, False, "gaussian", "eva", "orthogonal")


class LoraPair(NamedTuple):
    """What a LoRA adds to a linear layer's output: `x @ a.T @ b.T`."""

    a: NDArray[np.float32]
    """[rank, in]"""
    b: NDArray[np.float32]
    """[out, rank], with the scaling folded in."""


@attrs.frozen(kw_only=True, eq=False)
class Adapter:
    """A PEFT adapter on disk."""

    name: str
    path: Path
    type: str
    """PEFT's name for the method, in lower case: `lora`, `ia3`, `prefix_tuning`, ..."""
    fingerprint: bytes
    """A hash of the settings and the weights."""
    lora: Mapping[str, LoraPair] | None
    """By the base model's module name. None if the adapter is anything more than plain LoRA."""
    config: Mapping[str, Any] = attrs.field(repr=False)
    weight_shapes: Mapping[str, tuple[int, ...]] = attrs.field(repr=False)

    @property
    def rewrites_base(self) -> bool:
        """Whether PEFT changes the base model's weights when it loads this adapter."""
        return _rewrites_base(self.config)

    def check_fit(self, linear_shapes: Mapping[str, tuple[int, int]]) -> None:
        """Refuse a plain LoRA made for another model, given the base's linear layers as name -> (out, in)."""
        lora = self.lora or {}
        for module, (a, b) in lora.items():
            shape = (b.shape[0], a.shape[1])
            if module not in linear_shapes:
                raise self.misfit(f"the model has no linear layer {module}")
            if shape != linear_shapes[module]:
                raise self.misfit(f"{module} is {linear_shapes[module]} in the model and {shape} in the adapter")
        for module in linear_shapes:
            if lora and module not in lora and self._must_cover(module):
                raise self.misfit(f"it has no weights for {module}")

    def check_vocabulary(self, tables: Collection[str], vocab_size: int, width: int) -> None:
        """Refuse an adapter that was trained after the embeddings were resized. `tables` names them and the head."""
        sizes = {_vocab_size_of(key, shape, tables, width) for key, shape in self.weight_shapes.items()}
        trained = self.config.get("trainable_token_indices") or []
        for token_ids in trained.values() if isinstance(trained, dict) else [trained]:
            sizes |= {token_id + 1 for token_id in token_ids if token_id >= vocab_size}
        if other := max(sizes - {0, vocab_size}, default=0):
            raise ModelLoadError(
                f"Adapter {self.name!r} was trained with a vocabulary of {other} tokens, and the model has "
                f"{vocab_size}. Call resize_token_embeddings({other}) on the model, merge the adapter into it with "
                "PEFT's merge_and_unload(), save that with the adapter's tokenizer, and serve the folder."
            )

    def misfit(self, reason: str) -> ModelLoadError:
        base = self.config.get("base_model_name_or_path") or "the model that it was trained on"
        return ModelLoadError(f"Adapter {self.name!r} does not fit this model: {reason}. Serve it with {base}.")

    def _must_cover(self, module: str) -> bool:
        targets = self.config.get("target_modules")
        narrowed = self.config.get("exclude_modules") or self.config.get("layers_to_transform") is not None
        return isinstance(targets, list) and not narrowed and any(module.endswith(f".{name}") for name in targets)


def read_adapter(name: str, path: Path) -> Adapter:
    """Read the folder that PEFT's `save_pretrained` wrote."""
    config_file = path / "adapter_config.json"
    weights_file = next((path / file for file in _WEIGHT_FILES if (path / file).is_file()), None)
    if weights_file is None or not config_file.is_file():
        raise ModelLoadError(
            f"Adapter {name!r}: {path} lacks adapter_config.json or adapter_model.safetensors. "
            "Give a folder that PEFT's save_pretrained wrote."
        )
    try:
        config = json.loads(config_file.read_bytes())
        stored = weights_file.read_bytes()
        weights = _from_safetensors(stored) if weights_file.suffix == ".safetensors" else _from_pickle(stored)
        digest = hashlib.sha256(json.dumps(config, sort_keys=True).encode())
        digest.update(stored)
        return Adapter(
            name=name,
            path=path,
            type=config["peft_type"].lower(),
            fingerprint=digest.digest(),
            lora=_lora_pairs(config, weights) if _is_plain_lora(config, weights) else None,
            config=config,
            weight_shapes={key: weight.shape for key, weight in weights.items()},
        )
    except pickle.UnpicklingError as error:
        raise ModelLoadError(
            f"Adapter {name!r}: {weights_file} holds more than tensors, so it is not loaded. Save it as safetensors."
        ) from error
    except Exception as error:  # Any setting may have any type, and a pattern may be no regex.
        raise ModelLoadError(
            f"Adapter {name!r} in {path} is damaged ({error!r}). Save or download it again."
        ) from error


def _from_safetensors(stored: bytes) -> dict[str, NDArray[Any]]:
    return {
        key: _decode(tensor["data"], tensor["dtype"]).reshape(tensor["shape"])
        for key, tensor in safetensors.deserialize(stored)
    }


def _decode(data: bytes, dtype: str) -> NDArray[Any]:
    if dtype == "BF16":  # The upper half of a float32. NumPy has no such type.
        return (np.frombuffer(data, "<u2").astype(np.uint32) << 16).view(np.float32)
    if dtype in _FLOAT_TYPES:
        return np.frombuffer(data, _FLOAT_TYPES[dtype]).astype(np.float32)
    # Indices or flags of some other method, of which only the shape is used.
    return np.frombuffer(data, {"I64": "<i8", "I32": "<i4", "I16": "<i2"}.get(dtype, "u1"))


def _from_pickle(stored: bytes) -> dict[str, NDArray[Any]]:
    import torch

    weights = torch.load(io.BytesIO(stored), map_location="cpu", weights_only=True)
    return {key: weight.detach().float().contiguous().numpy() for key, weight in weights.items()}


def _vocab_size_of(key: str, shape: tuple[int, ...], tables: Collection[str], width: int) -> int:
    """The vocabulary that a saved tensor is for, or 0 if it does not tell."""
    if len(shape) != 2 or not any(f".{table}." in key for table in tables):
        return 0
    if "lora_embedding_A" in key:
        return shape[1]
    is_whole_table = key.endswith(".weight") and "lora_" not in key and shape[1] == width
    return shape[0] if is_whole_table or "lora_B" in key else 0


def _rewrites_base(config: Mapping[str, Any]) -> bool:
    return config.get("init_lora_weights", True) not in _INITS_THAT_KEEP_THE_BASE


def _is_plain_lora(config: Mapping[str, Any], weights: Mapping[str, NDArray[Any]]) -> bool:
    return (
        config["peft_type"] == "LORA"
        and not _rewrites_base(config)
        and all(option in _PLAIN_LORA_OPTIONS for option, value in config.items() if value)
        and all(_LORA_WEIGHT.fullmatch(key) and weight.ndim == 2 for key, weight in weights.items())
    )


def _lora_pairs(config: Mapping[str, Any], weights: Mapping[str, NDArray[np.float32]]) -> dict[str, LoraPair]:
    if not weights:
        raise ValueError("it holds no weights")
    pairs = {}
    for module in sorted({match["module"] for match in map(_LORA_WEIGHT.fullmatch, weights) if match}):
        a, b = (weights[f"base_model.model.{module}.lora_{half}.weight"] for half in "AB")
        rank = _setting_for(module, config.get("rank_pattern"), config["r"])
        alpha = _setting_for(module, config.get("alpha_pattern"), config["lora_alpha"])
        if not a.dtype == b.dtype == np.float32:
            raise ValueError(f"the weights of {module} are not floats")
        if not rank == a.shape[0] == b.shape[1]:
            raise ValueError(f"{module} should have rank {rank}, but A is {a.shape} and B is {b.shape}")
        scaling = alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)
        pairs[module] = LoraPair(a, b * np.float32(scaling))
    return pairs


def _setting_for(module: str, patterns: Mapping[str, float] | None, default: float) -> float:
    """The value of the first pattern that matches the end of the module's dotted name."""
    matches = (value for pattern, value in (patterns or {}).items() if re.fullmatch(rf"(.*\.)?({pattern})", module))
    return next(matches, default)
