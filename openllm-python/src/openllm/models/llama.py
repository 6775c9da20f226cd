"""Llama 2 and 3, SmolLM and SmolLM2, and the many models that are published as Llamas."""

from openllm.models.blocks import attention, dense, head_size, pre_norm_layer
from openllm.models.config_values import Config
from openllm.models.description import Layer
from openllm.models.family import Family
from openllm.models.gguf.form import GgufForm
from openllm.models.gguf.metadata import Metadata
from openllm.models.rope import read_rope


def _layer(config: Config, index: int) -> Layer:
    return pre_norm_layer(
        config, index, attention(config, index, read_rope(config, head_size(config))), dense(config, index)
    )


def _is_plain(metadata: Metadata) -> bool:
    """Mistral and Mixtral are converted as Llamas too."""
    return not metadata.get("expert_count", 0) and "attention.sliding_window" not in metadata


LLAMA = Family(
    layer=_layer,
    gguf=GgufForm(architectures=("llama",), applies=_is_plain, pairs_neighbours=True),
)
