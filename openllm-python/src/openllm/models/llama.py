"""Llama 2 and 3, SmolLM and SmolLM2, and the many models that are published as Llamas."""

from openllm.models.blocks import attention, dense, head_size, pre_norm_layer
from openllm.models.config_values import Config
from openllm.models.description import Layer
from openllm.models.family import Family
from openllm.models.rope import read_rope


def _layer(config: Config, index: int) -> Layer:
    return pre_norm_layer(
        config, index, attention(config, index, read_rope(config, head_size(config))), dense(config, index)
    )


LLAMA = Family(layer=_layer)
