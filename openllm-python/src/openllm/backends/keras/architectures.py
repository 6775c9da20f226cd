"""The checkpoints that keras-hub computes as transformers does. Its converters drop what they do not know, silently."""

import contextlib
import functools
import textwrap
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NoReturn

import attrs

from openllm_core.exceptions import ModelLoadError, OpenLLMException, UnsupportedError

Config = Mapping[str, Any]

DTYPES = ("float32", "float16", "bfloat16")


@attrs.frozen(kw_only=True)
class KerasArchitecture:
    assumed: Config
    """The values that keras-hub computes with, whatever the config says."""
    rope_types: tuple[str, ...] = ("default",)
    full_attention_period: int = 1
    """In keras-hub every n-th layer sees the whole sequence, and the others a window."""
    has_own_head_dim: bool = True
    dtypes: tuple[str, ...] = DTYPES
    converts_through_float16: bool = False
    """Its converter would round weights that are stored in float32."""
    size_fields: tuple[str, str] = ("hidden_size", "num_attention_heads")
    final_norm: str = "layer_norm"
    """The backbone's attribute."""
    has_position_embedding: bool = False
    scales_embedding: bool = False
    cache_keyword: str = "self_attention_cache"
    """By which a layer takes its past. With `_update_index` after it, it names the position to write at."""
    takes_cache_as_pair: bool = False


_SILU: Config = {"hidden_act": "silu"}
_UNBIASED: Config = {"attention_bias": False, "mlp_bias": False}
_UNTIED: Config = {"tie_word_embeddings": False}
_QWEN: Config = {**_SILU, **_UNBIASED, "use_sliding_window": False}
_GEMMA: Config = {**_UNBIASED, "tie_word_embeddings": True, "use_bidirectional_attention": False}
_GELU = "gelu_pytorch_tanh"
_ALL_SPARSE: Config = {"decoder_sparse_step": 1, "mlp_only_layers": []}
_gemma = functools.partial(KerasArchitecture, scales_embedding=True, cache_keyword="cache")

ARCHITECTURES: Mapping[str, KerasArchitecture] = {
    "gemma": _gemma(assumed={**_GEMMA, "hidden_act": _GELU, "rope_theta": 1e4}),
    "gemma2": _gemma(assumed={**_GEMMA, "hidden_activation": _GELU, "rope_theta": 1e4}, full_attention_period=2),
    "gemma3_text": _gemma(
        assumed={
            **_GEMMA,
            "hidden_activation": _GELU,
            "attn_logit_softcapping": None,  # keras-hub would apply it, and transformers does not.
            "rope_theta of sliding_attention": 1e4,
            "rope_theta of full_attention": 1e6,
        },
        rope_types=("default", "linear"),
        full_attention_period=6,
        takes_cache_as_pair=True,
    ),
    "gpt2": KerasArchitecture(
        assumed={
            "activation_function": "gelu_new",
            "layer_norm_epsilon": 1e-5,
            "scale_attn_weights": True,
            "scale_attn_by_inverse_layer_idx": False,
            "tie_word_embeddings": True,
        },
        size_fields=("n_embd", "n_head"),
        has_position_embedding=True,
    ),
    "llama": KerasArchitecture(
        assumed={**_SILU, **_UNBIASED}, rope_types=("default", "llama3"), has_own_head_dim=False
    ),
    "mistral": KerasArchitecture(assumed={**_SILU, **_UNTIED}, converts_through_float16=True),
    "mixtral": KerasArchitecture(assumed={**_SILU, **_UNTIED}, has_own_head_dim=False),
    "qwen2": KerasArchitecture(assumed=_QWEN, has_own_head_dim=False),
    "qwen2_moe": KerasArchitecture(
        assumed={**_QWEN, **_UNTIED, **_ALL_SPARSE, "qkv_bias": True}, has_own_head_dim=False
    ),
    "qwen3": KerasArchitecture(assumed=_QWEN),
    "qwen3_moe": KerasArchitecture(assumed={**_QWEN, **_ALL_SPARSE}),
    "smollm3": KerasArchitecture(
        assumed={**_QWEN, "tie_word_embeddings": True}, has_own_head_dim=False, dtypes=("float32",), final_norm="norm"
    ),
}
"""By `model_type`. Each is tested against transformers."""


def check_checkpoint(folder: Path, stored: Config, dtype: str) -> None:
    """`stored` is the folder's `config.json`. Once the weights are there, the details can wait for the loader."""
    _check_kind(stored, dtype)
    if not any(folder.glob("*.safetensors")):
        read_config(folder, dtype)


def read_config(folder: Path, dtype: str) -> Config:
    """The config as transformers understands it, with every default filled in. Raise unless keras-hub honours it."""
    from transformers import AutoConfig

    with loading(folder):
        config: Config = AutoConfig.from_pretrained(folder, trust_remote_code=False).to_dict()
    _check_kind(config, dtype)
    if field := next(_dropped_fields(config), None):
        _refuse(f"keras-hub cannot honour this {config['model_type']} model's {field}")
    return config


def head_dim(config: Config) -> int:
    return int(config.get("head_dim") or _width_of_a_head(config))


@contextlib.contextmanager
def loading(folder: Path) -> Iterator[None]:
    try:
        yield
    except OpenLLMException:
        raise
    except Exception as error:
        raise ModelLoadError(f"Cannot load {folder}: {textwrap.shorten(str(error), 300)}") from error


def _check_kind(config: Config, dtype: str) -> None:
    model_type = config.get("model_type")
    if not isinstance(model_type, str) or model_type not in ARCHITECTURES:
        _refuse(f"The flax and tf backends do not run the architecture {model_type!r}")
    if config.get("quantization_config"):
        _refuse("keras-hub cannot read a checkpoint that has a quantization_config")
    if dtype not in ("auto", *ARCHITECTURES[model_type].dtypes):
        raise UnsupportedError(f"keras-hub cannot run {model_type} in {dtype}: leave out --dtype.", param="dtype")


def _dropped_fields(config: Config) -> Iterator[str]:
    architecture = ARCHITECTURES[config["model_type"]]
    settings = dict(config)
    rope = config.get("rope_parameters") or {}
    by_layer_type = {f" of {name}": value for name, value in rope.items() if isinstance(value, dict)}
    for suffix, parameters in (by_layer_type or {"": rope}).items():
        settings[f"rope_theta{suffix}"] = parameters.get("rope_theta")
        if (kind := parameters.get("rope_type", "default")) not in architecture.rope_types:
            yield f"rope_type {kind}"
        if parameters.get("partial_rotary_factor", 1) != 1:
            yield "partial_rotary_factor"
    yield from (name for name, value in architecture.assumed.items() if settings.get(name) not in (None, value))
    if not architecture.has_own_head_dim and head_dim(config) != _width_of_a_head(config):
        yield "head_dim"
    if architecture.converts_through_float16 and config.get("dtype") not in ("float16", "bfloat16"):
        yield "dtype"
    if config.get("query_pre_attn_scalar") not in (None, head_dim(config)):
        yield "query_pre_attn_scalar"
    period = architecture.full_attention_period
    for number, layer_type in enumerate(config.get("layer_types") or (), 1):
        if layer_type != ("sliding_attention" if number % period else "full_attention"):
            yield "layer_types"


def _width_of_a_head(config: Config) -> int:
    width, num_heads = (config[name] for name in ARCHITECTURES[config["model_type"]].size_fields)
    return int(width // num_heads)


def _refuse(reason: str) -> NoReturn:
    raise UnsupportedError(f"{reason}: use --backend pt.", param="backend")
