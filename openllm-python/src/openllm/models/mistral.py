"""Mistral: a Llama with a window in every layer."""

from openllm.models.blocks import attention, dense, head_size, pre_norm_layer
from openllm.models.config_values import COUNT, Config
from openllm.models.description import Layer
from openllm.models.family import Family
from openllm.models.rope import read_rope


def _layer(config: Config, index: int) -> Layer:
    mixer = attention(config, index, read_rope(config, head_size(config)), has_window=True)
    return pre_norm_layer(config, index, mixer, dense(config, index))


MISTRAL = Family(
    layer=_layer,
    fields={"sliding_window": COUNT},
    defaults={"num_key_value_heads": 8, "sliding_window": 4096},
)
