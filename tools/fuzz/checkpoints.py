"""Spoils a tiny checkpoint's config, tensors, header or adapter, and runs one step of it on the fused runner."""

import json
import random
import shutil
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from ml_dtypes import bfloat16, float8_e4m3fn
from numpy.typing import NDArray
from safetensors.numpy import save

from openllm.models.config_values import ROPE_PARAMETERS
from openllm.models.reading import FIELDS, FOREIGN_FIELDS, read_architecture
from openllm.runners.fused import load_fused
from openllm.weights.adapters import read_adapter
from openllm_core.backend import ModelFiles
from openllm_core.engine_config import EngineConfig
from openllm_core.exceptions import ModelLoadError, UnsupportedError
from tools.fuzz._one_step import run_one_step

Json: TypeAlias = dict[str, Any]
Tensors: TypeAlias = dict[str, NDArray[Any]]

_SIZES = {"vocab_size": 40, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "head_dim": 16}
_SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 128}
_SCALED = {"factor": 4.0, "original_max_position_embeddings": 32}
_ROPES: list[Json] = [
    {"rope_type": "default"},
    *({"rope_type": kind, **_SCALED} for kind in ("linear", "dynamic", "yarn")),
    {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, **_SCALED},
    {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [2.0] * 8, **_SCALED},
]
_LAYER_TYPES = ["sliding_attention", "full_attention"]
_OWN_FIELDS: dict[str, list[Any]] = {
    **{name: [3] for name in ("num_local_experts", "num_experts")},
    **{name: [1, 2, 3] for name in ("num_experts_per_tok", "top_k_experts")},
    **{name: [False, True] for name in ("enable_moe_block", "attention_k_eq_v", "use_double_wide_mlp")},
    **{
        name: [5, 32]
        for name in ("moe_intermediate_size", "shared_expert_intermediate_size", "shared_intermediate_size")
    },
    **{name: [5, 32] for name in ("linear_key_head_dim", "linear_value_head_dim", "mamba_head_dim", "hc_lowrank")},
    **{name: [5, 32] for name in ("mamba_d_state", "ssm_state_size", "moe_shared_expert_intermediate_size")},
    **{name: [1, 2] for name in ("linear_num_key_heads", "mamba_n_heads", "n_groups", "full_attention_interval")},
    **{name: [2, 6] for name in ("linear_num_value_heads", "mamba_num_heads", "indexer_n_heads", "indexer_budget")},
    **{
        name: [1, 4, 19] for name in ("linear_conv_kernel_dim", "conv_L_cache", "conv_kernel", "indexer_compress_ratio")
    },
    "full_attn_idxs": [[1]],
    "num_dense_layers": [1],
    "sliding_window": [1, 7, 64],
    "hidden_size_per_layer_input": [0, 5],
    "num_kv_shared_layers": [0, 2],
}
_NAMES = sorted(
    {*FOREIGN_FIELDS, *ROPE_PARAMETERS, *(name for fields in FIELDS.values() for name in fields)}
    | {"bits", "group_size", "dynamic", "checkpoint_format", "pack_dtype", "quant_method", "auto_map"}
    | {"rank_pattern", "alpha_pattern", "use_rslora", "init_lora_weights", "exclude_modules"}
)
_VALUES: list[Any] = [
    *(None, True, False, -1, 0, 1, 2, 3, 4, 8, 15, 32, 64, 128, 4096, 10**6, 2**31, 2**40, 2**63, 10**400),
    *(0.5, 4.0, 64.0, -0.0, 1e-320, 1e-40, 1e38, 1e308, float("nan"), float("inf")),
    *("", "64", "1e9", "llama", "phi3", "yarn", "longrope", "gptq", "awq", "gptq_v2", "F32", "\ud800", "[" * 5000),
    *([], [0], [1, 1], [2**62, 2**62], ["sliding_attention"] * 2, [[]], [None], {}, {"a": 1}, {"(": 2}, {"a": {}}),
    *({"q_proj": 0}, {"q_proj": "2"}, {"+:q_proj": {"bits": 8}}, {"quant_method": "gptq"}),
]
_DTYPES: list[Any] = [np.float64, np.float32, np.float16, bfloat16, np.int64, np.int32, np.int8, np.uint8, np.bool_]
_HEADER_DTYPES = ["F32", "I32", "U32", "BF16", "F8_E4M3", "F8_E5M2", "F4", "C64", "BOOL", "F128"]


def prepare(folder: Path) -> Callable[[random.Random], None]:
    warnings.simplefilter("ignore", RuntimeWarning)  # NumPy's, about the casts of spoilt numbers.

    def try_one(rng: random.Random) -> None:
        shutil.rmtree(work := folder / "input", ignore_errors=True)
        config, tensors = _checkpoint(rng)
        lora_config, lora = _adapter(config)
        has_adapter = rng.random() < 0.4
        spoils_adapter = has_adapter and rng.random() < 0.6
        quantize = None if "quantization_config" in config else rng.choice([None, None, "int8", "int4"])
        settings = EngineConfig(threads=1, quantize=quantize, dtype=rng.choice(["auto", "float32", "float16"]))
        model_files = _files(None if spoils_adapter else rng, config, tensors)
        _write(work / "model", ("config.json", "model.safetensors"), model_files)
        lora_files = _files(rng if spoils_adapter else None, lora_config, lora)
        _write(work / "lora", ("adapter_config.json", "adapter_model.safetensors"), lora_files)
        try:
            adapters = {"lora": read_adapter("lora", work / "lora")} if has_adapter else {}
            runner = load_fused(ModelFiles(work / "model", work / "cache"), settings, adapters)
        except (ModelLoadError, UnsupportedError) as error:
            assert "\n" not in str(error), error
            return
        run_one_step(runner, rng, "lora" if has_adapter else None)

    return try_one


def _checkpoint(rng: random.Random) -> tuple[Json, Tensors]:
    config: Json = {"model_type": rng.choice(list(FIELDS)), **_SIZES, "rope_parameters": dict(rng.choice(_ROPES))}
    if config["model_type"] == "phi3":  # Its yarn is another name for longrope.
        config["rope_parameters"] = dict(rng.choice([_ROPES[0], _ROPES[-1]]))
    if rng.random() < 0.3:  # Sizes that agree with the tensors, and that fit no tile.
        config |= {"vocab_size": rng.randint(1, 70), "hidden_size": rng.randint(1, 70)}
        config |= {"intermediate_size": rng.randint(1, 70), "head_dim": 2 * rng.randint(1, 70), "rope_parameters": {}}
        config |= {"num_attention_heads": 2 * rng.choice([1, 3, 25, 50])}
    if config["model_type"].startswith(("gemma3", "gemma4", "lfm3")):
        config["rope_parameters"] = dict.fromkeys(_LAYER_TYPES, config["rope_parameters"])
        config |= {"num_hidden_layers": 4, "layer_types": _LAYER_TYPES * 2, "global_head_dim": config["head_dim"]}
    config["vocab_size_per_layer_input"] = config["vocab_size"]
    config |= {name: rng.choice(values) for name, values in _OWN_FIELDS.items() if name in FIELDS[config["model_type"]]}
    method = rng.choice([None, None, "gptq", "awq", "fp8"])
    architecture, numbers = read_architecture(config), np.random.default_rng(rng.getrandbits(32))
    tables = ("model.embed_tokens", "lm_head")
    shapes: dict[str, tuple[int, ...]] = {
        f"{table}.weight": (config["vocab_size"], config["hidden_size"]) for table in tables
    }
    tensors: Tensors = {}
    for name, shape in architecture.tensor_shapes():
        module, is_linear = name.removesuffix(".weight"), len(shape) == 2 and "embed_tokens" not in name
        if is_linear:
            shapes[f"{module}.bias"] = shape[:1]
        if is_linear and method:
            tensors |= {f"{module}.{kind}": array for kind, array in _quantized(numbers, method, *shape).items()}
        else:
            shapes[name] = shape
    if method:
        config["quantization_config"] = {
            "quant_method": method,
            "bits": 4,
            "group_size": 32,
            "weight_block_size": [16, 32],
        }
    tensors |= {name: numbers.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    if config["model_type"] == "gemma4_text":  # Its experts lie beside the dense block.
        tensors = {name.replace("mlp.experts", "experts"): array for name, array in tensors.items()}
    return config, tensors


def _quantized(numbers: np.random.Generator, method: str, width: int, depth: int) -> Tensors:
    def words(*shape: int) -> NDArray[np.int32]:
        return numbers.integers(2**31, size=shape, dtype=np.int32)

    if method == "fp8":
        codes = numbers.integers(127, size=(width, depth), dtype=np.uint8).view(float8_e4m3fn)
        return {"weight": codes, "weight_scale_inv": np.full((-(-width // 16), -(-depth // 32)), 0.001, np.float32)}
    num_groups, across = -(-depth // 32), -(-width // 8)
    tensors: Tensors = {"qzeros": words(num_groups, across), "scales": np.full((num_groups, width), 0.01, np.float16)}
    if method == "awq":
        return tensors | {"qweight": words(depth, across)}
    groups = np.random.default_rng(depth).permutation(np.arange(depth, dtype=np.int32) // 32)
    return tensors | {"qweight": words(-(-depth // 8), width), "g_idx": groups}


def _adapter(config: Json) -> tuple[Json, Tensors]:
    tensors: Tensors = {}
    shapes = read_architecture(config | {"quantization_config": None}).linear_shapes()
    for module, (width, depth) in shapes.items():
        for half, shape in (("A", (4, depth)), ("B", (width, 4))):
            tensors[f"base_model.model.{module}.lora_{half}.weight"] = np.full(shape, 0.01, np.float32)
    return {"peft_type": "LORA", "r": 4, "lora_alpha": 8, "target_modules": ["o_proj"]}, tensors


def _files(rng: random.Random | None, config: Json, tensors: Tensors) -> tuple[bytes, bytes]:
    """A config's bytes and a safetensors file's. With a generator, some part of them is spoilt."""
    if rng is None:
        return json.dumps(config).encode(), save(tensors)
    spoils = rng.choices(["config", "tensor", "header", "nothing"], [5, 4, 2, 1], k=rng.randint(1, 2))
    for _ in range(spoils.count("config")):
        _spoil_json(rng, config)
    if "tensor" in spoils:
        _spoil_tensor(rng, tensors)
    return json.dumps(config).encode(), _spoil_header(rng, save(tensors)) if "header" in spoils else save(tensors)


def _write(folder: Path, names: tuple[str, str], contents: tuple[bytes, bytes]) -> None:
    folder.mkdir(parents=True)
    for name, content in zip(names, contents, strict=True):
        (folder / name).write_bytes(content)


def _objects_in(value: Json) -> Iterator[Json]:
    yield value
    for inner in value.values():
        if isinstance(inner, dict):
            yield from _objects_in(inner)


def _spoil_json(rng: random.Random, root: Json) -> None:
    target = rng.choice(list(_objects_in(root)))
    name = rng.choice(list(target) if target and rng.random() < 0.6 else _NAMES)
    if rng.random() < 0.1:
        target.pop(name, None)
    else:
        target[name] = json.loads(json.dumps(rng.choice(_VALUES)))


def _spoil_tensor(rng: random.Random, tensors: Tensors) -> None:
    """The file stays well formed, so that the change gets past safetensors' own checks."""
    name = rng.choice(list(tensors))
    array = tensors.pop(name)
    match rng.randrange(6):
        case 0:
            tensors[name] = array.astype(rng.choice(_DTYPES))
        case 1:
            sizes = [0, 1, 2, *array.shape, array.shape[0] + 1, array.shape[-1] - 1, 2 * array.shape[0]]
            tensors[name] = np.resize(array, rng.choices(sizes, k=rng.choice([0, 1, 2, 2, 2]))) if array.size else array
        case 2:
            tensors[name] = np.empty(rng.choice([(0, 2**40), (2**40, 0)]), array.dtype)
        case 3:
            extremes = [-1, 0, 5, 2**31 - 1, -(2**31)] if array.dtype == np.int32 else [np.nan, np.inf, 0, 6e4]
            np.put(array, rng.choice([range(array.size), [rng.randrange(array.size)]]), rng.choice(extremes))
            tensors[name] = array
        case 4:
            suffix = rng.choice(["weight", "bias", "qweight", "qzeros", "scales", "g_idx"])
            tensors |= {name: array, f"{name.rpartition('.')[0]}.{suffix}": array.copy()}


def _spoil_header(rng: random.Random, stored: bytes) -> bytes:
    end = 8 + int.from_bytes(stored[:8], "little")
    header, data = json.loads(stored[8:end]), stored[end:]
    entry = rng.choice(list(header.values()))
    match rng.randrange(6):
        case 0:
            _spoil_json(rng, header)
        case 1:
            entry["dtype"] = rng.choice(_HEADER_DTYPES)
        case 2:  # The same bytes as another type.
            entry["dtype"], entry["shape"] = "F8_E4M3", [entry["data_offsets"][1] - entry["data_offsets"][0]]
        case 3:
            entry["data_offsets"][rng.randrange(2)] += rng.choice([-4, 1, 4, 2**40])
        case 4:
            return stored[: rng.randrange(len(stored))]
        case 5:
            return rng.choice([0, 2**31, 2**64 - 1]).to_bytes(8, "little") + stored[8:]
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data
