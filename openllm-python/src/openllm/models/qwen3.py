"""Qwen3: a Qwen2 that normalises each head's queries and keys."""

import attrs

from openllm.models.blocks import dense, pre_norm_layer, with_head_norms
from openllm.models.config_values import Config
from openllm.models.description import Layer
from openllm.models.gguf.form import GgufForm
from openllm.models.qwen2 import QWEN2, qwen_attention


def _layer(config: Config, index: int) -> Layer:
    mixer = with_head_norms(config, index, qwen_attention(config, index))
    return pre_norm_layer(config, index, mixer, dense(config, index))


QWEN3 = attrs.evolve(
    QWEN2,
    layer=_layer,
    defaults={**QWEN2.defaults, "head_dim": 128},
    gguf=GgufForm(architectures=("qwen3",)),
)
