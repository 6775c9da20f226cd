"""LFM3: an LFM2 with norms on both sides of each block, a gate for each head, and a window in some attention layers."""

from typing import Any

from openllm.models.blocks import (
    FULL,
    SLIDING,
    attention,
    dense,
    head_size,
    layer_type,
    norm,
    pre_norm_layer,
    product,
    with_head_norms,
)
from openllm.models.config_values import COUNT, SWITCH, Config
from openllm.models.description import Body, Layer
from openllm.models.family import Family
from openllm.models.gguf.configs import ropes_by_layer_type, window_config
from openllm.models.gguf.form import GgufForm
from openllm.models.gguf.metadata import Metadata
from openllm.models.lfm2 import (
    CONVOLUTION,
    LFM2,
    LFM_DEFAULTS,
    LFM_FIELDS,
    LFM_GGUF_NAMES,
    LFM_MODULES,
    derived_for_lfm,
    lfm_from_gguf,
    short_convolution,
)
from openllm.models.rope import parameters_for, read_rope
from openllm.weights.naming import Naming


def _layer(config: Config, index: int) -> Layer:
    layer = pre_norm_layer(config, index, _mixer(config, index), dense(config, index))
    if not config["use_sandwich_norm"]:
        return layer
    norms = (norm(config, index, f"post_{name}_norm") for name in ("operator", "ffn"))
    return Layer(tuple(block._replace(post_norm=after) for block, after in zip(layer.blocks, norms, strict=True)))


def _mixer(config: Config, index: int) -> Body:
    otherwise = FULL if index % 4 == 2 else SLIDING if index and index % 4 == 0 else CONVOLUTION
    kind = layer_type(config, index, (FULL, SLIDING, CONVOLUTION), otherwise)
    if kind == CONVOLUTION:
        return short_convolution(config, index)
    rope = read_rope(config, head_size(config), parameters_for(config, kind))
    mixer = with_head_norms(config, index, attention(config, index, rope, has_window=kind == SLIDING))
    gates = product(index, "self_attn.", config["hidden_size"], g_proj=mixer.num_heads)._replace(may_quantize=False)
    return mixer._replace(head_gates=gates) if config["use_attention_gate"] else mixer


def _from_gguf(metadata: Metadata) -> dict[str, Any]:
    config, windows = lfm_from_gguf(metadata), window_config(metadata, period=1)
    kinds = zip(config["layer_types"], windows["layer_types"], strict=True)
    return (
        config
        | windows
        | {
            "layer_types": [kind if kind == CONVOLUTION else attention_kind for kind, attention_kind in kinds],
            "rope_parameters": ropes_by_layer_type(metadata),
            "use_sandwich_norm": metadata.has_tensor("post_ffw_norm.weight"),
            "use_attention_gate": metadata.has_tensor("attn_gate.weight"),
        }
    )


_GGUF_NAMES = {
    **LFM_GGUF_NAMES,
    "post_operator_norm": "post_attention_norm",
    "post_ffn_norm": "post_ffw_norm",
    "self_attn.g_proj": "attn_gate",
}


LFM3 = Family(
    layer=_layer,
    fields={
        **LFM_FIELDS,
        **dict.fromkeys(("use_sandwich_norm", "use_attention_gate"), SWITCH),
        "sliding_window": COUNT,
    },
    defaults={
        **LFM_DEFAULTS,
        **dict.fromkeys(("use_sandwich_norm", "use_attention_gate"), True),
        "num_key_value_heads": 4,
        "head_dim": 128,
        "conv_L_cache": 7,
        "sliding_window": 256,
        "rope_parameters": {
            SLIDING: {"rope_theta": 1e4},
            FULL: {"rope_type": "proportional", "rope_theta": 1e6, "partial_rotary_factor": 0.5},
        },
    },
    derived=derived_for_lfm,
    inert=LFM2.inert,
    naming=Naming({**LFM_MODULES, "self_attn.gate_proj": "self_attn.g_proj"}),
    gguf=GgufForm(architectures=("lfm3",), config=_from_gguf, names=_GGUF_NAMES),
)
