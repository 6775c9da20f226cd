"""SmolLM3: a Llama in which some layers have no RoPE, and may have a window instead."""

from typing import Any

from openllm.models.blocks import WINDOW_FIELDS, attention, dense, head_size, pre_norm_layer, slides
from openllm.models.config_values import SIZE, SWITCH, Config, Kind
from openllm.models.description import Layer
from openllm.models.family import Family
from openllm.models.gguf.configs import llama_config
from openllm.models.gguf.form import GgufForm
from openllm.models.gguf.metadata import Metadata
from openllm.models.rope import read_rope


def _layer(config: Config, index: int) -> Layer:
    flags = config.get("no_rope_layers")  # Despite its name, it is 1 where a layer has RoPE.
    rotates = flags[index] if flags else (index + 1) % config["no_rope_layer_interval"]
    has_window = slides(config, index, bool(config.get("use_sliding_window")) and not rotates)
    mixer = attention(config, index, read_rope(config, head_size(config)) if rotates else None, has_window=has_window)
    return pre_norm_layer(config, index, mixer, dense(config, index))


def _from_gguf(metadata: Metadata) -> dict[str, Any]:
    key = "attention.rope_pattern"
    return llama_config(metadata) | {
        "no_rope_layers": list(map(bool, metadata.by_layer(key))) if key in metadata else None
    }


SMOLLM3 = Family(
    layer=_layer,
    fields={
        **WINDOW_FIELDS,
        "use_sliding_window": SWITCH,
        "no_rope_layers": Kind(list[bool], "a list of 0s and 1s", is_by_layer=True),
        "no_rope_layer_interval": SIZE,
    },
    defaults={"num_key_value_heads": 4, "rope_theta": 2e6, "tie_word_embeddings": True, "no_rope_layer_interval": 4},
    gguf=GgufForm(architectures=("smollm3",), config=_from_gguf, pairs_neighbours=True),
)
