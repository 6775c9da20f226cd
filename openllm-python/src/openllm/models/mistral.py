"""Mistral: a Llama with a window in every layer."""

from typing import Any

from openllm.models.blocks import attention, dense, head_size, pre_norm_layer
from openllm.models.config_values import COUNT, Config
from openllm.models.description import Layer
from openllm.models.family import Family
from openllm.models.gguf.configs import llama_config
from openllm.models.gguf.form import GgufForm
from openllm.models.gguf.metadata import Metadata
from openllm.models.rope import read_rope


def _layer(config: Config, index: int) -> Layer:
    mixer = attention(config, index, read_rope(config, head_size(config)), has_window=True)
    return pre_norm_layer(config, index, mixer, dense(config, index))


def mistral_from_gguf(metadata: Metadata) -> dict[str, Any]:
    """llama.cpp's own converter leaves the window out, and the file is then a Llama's."""
    return llama_config(metadata) | {"sliding_window": metadata.get("attention.sliding_window", 0)}


MISTRAL = Family(
    layer=_layer,
    fields={"sliding_window": COUNT},
    defaults={"num_key_value_heads": 8, "sliding_window": 4096},
    gguf=GgufForm(
        architectures=("llama",),
        applies=lambda metadata: not metadata.get("expert_count", 0) and "attention.sliding_window" in metadata,
        config=mistral_from_gguf,
        pairs_neighbours=True,
    ),
)
