"""gpt-oss: attention with sinks and a window in every other layer, and experts with a clamped gate."""

from typing import Any

from openllm.models.blocks import (
    EXPERT_FIELDS,
    NUM_EXPERTS,
    ROUTER_TRAINING,
    WINDOW_FIELDS,
    attention,
    experts,
    head_size,
    in_layer,
    pre_norm_layer,
    slides,
)
from openllm.models.config_values import POSITIVE, Config
from openllm.models.description import Activation, Layer, Vector
from openllm.models.family import Family
from openllm.models.gguf.configs import attention_config, experts_config, window_config
from openllm.models.gguf.form import GgufForm
from openllm.models.gguf.metadata import Metadata
from openllm.models.rope import read_rope
from openllm.weights.naming import Naming


def _layer(config: Config, index: int) -> Layer:
    rope = read_rope(config, head_size(config))
    mixer = attention(config, index, rope, has_window=slides(config, index, index % 2 == 0))
    mixer = mixer._replace(sinks=Vector(in_layer(index, "self_attn.sinks"), mixer.num_heads))
    gating = Activation(slope=config["swiglu_alpha"], limit=config["swiglu_limit"], up_offset=1.0)
    count = config.get("num_experts") or config["num_local_experts"]
    return pre_norm_layer(config, index, mixer, experts(config, index, count, config["num_experts_per_tok"], gating))


def _from_gguf(metadata: Metadata) -> dict[str, Any]:
    config = attention_config(metadata) | experts_config(metadata) | window_config(metadata, period=2)
    rope = config["rope_parameters"]
    rope["truncate"] = metadata.get("rope.scaling.yarn_truncate", False)  # The first files do not say.
    metadata.expect("rope.freq_base_swa", rope["rope_theta"])
    metadata.ignore("feed_forward_length")
    return config | {"intermediate_size": metadata.size("expert_feed_forward_length")}


GPT_OSS = Family(
    layer=_layer,
    fields={
        **WINDOW_FIELDS,
        **EXPERT_FIELDS,
        "num_experts": NUM_EXPERTS,
        "swiglu_alpha": POSITIVE,
        "swiglu_limit": POSITIVE,
    },
    defaults={
        "num_key_value_heads": 8,
        "head_dim": 64,
        "sliding_window": 128,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1.5e5,
        "rope_parameters": {
            "type": "yarn",
            "factor": 32.0,
            "truncate": False,
            "original_max_position_embeddings": 4096,
        },
        "num_local_experts": 128,
        "num_experts_per_tok": 4,
        "swiglu_alpha": 1.702,
        "swiglu_limit": 7.0,
    },
    inert=ROUTER_TRAINING,
    naming=Naming(interleaves_experts=True),
    gguf=GgufForm(
        architectures=("gpt-oss",),
        config=_from_gguf,
        names={"post_attention_layernorm": "post_attention_norm", "self_attn.sinks": "attn_sinks.weight"},
    ),
)
