"""Ministral 3: a Mistral whose queries grow with their position, once that is past the original context."""

from typing import Any

import attrs

from openllm.models.blocks import attention, dense, head_size, pre_norm_layer
from openllm.models.config_values import COUNT, Config
from openllm.models.description import Layer
from openllm.models.family import Family
from openllm.models.gguf.form import GgufForm
from openllm.models.gguf.metadata import Metadata
from openllm.models.mistral import mistral_from_gguf
from openllm.models.rope import read_rope, rope_parameters

_YARN = {"type": "yarn", "rope_theta": 1e6, "factor": 16.0, "original_max_position_embeddings": 16384}


def _layer(config: Config, index: int) -> Layer:
    rope = read_rope(config, head_size(config))
    rope = attrs.evolve(rope, query_growth=rope_parameters(config).get("llama_4_scaling_beta", 0.0))
    return pre_norm_layer(config, index, attention(config, index, rope, has_window=True), dense(config, index))


def _from_gguf(metadata: Metadata) -> dict[str, Any]:
    config = mistral_from_gguf(metadata)
    config["rope_parameters"]["llama_4_scaling_beta"] = metadata.get("attention.temperature_scale", 0.0)
    return config


MINISTRAL3 = Family(
    layer=_layer,
    fields={"sliding_window": COUNT},
    defaults={
        "num_key_value_heads": 8,
        "head_dim": 128,
        "rms_norm_eps": 1e-5,
        "rope_parameters": _YARN | {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.1},
    },
    gguf=GgufForm(architectures=("mistral3",), config=_from_gguf, pairs_neighbours=True, may_be_multimodal=True),
)
