"""Phi-3 and Phi-4: a Llama with joint matrices, a window in every layer, and RoPE on part of each head."""

from typing import Any

from openllm.models.blocks import attention, dense, head_size, pre_norm_layer
from openllm.models.config_values import COUNT, Config
from openllm.models.description import Layer
from openllm.models.family import Family
from openllm.models.gguf.form import GgufForm
from openllm.models.gguf.metadata import Metadata
from openllm.models.mistral import mistral_from_gguf
from openllm.models.rope import read_rope
from openllm_core.exceptions import UnsupportedError


def _layer(config: Config, index: int) -> Layer:
    rope = read_rope(config, head_size(config), synonyms={"su": "longrope", "yarn": "longrope"}, may_be_partial=True)
    mixer = attention(config, index, rope, has_window=True, joint="qkv_proj")
    return pre_norm_layer(config, index, mixer, dense(config, index, joint="gate_up_proj"))


def _from_gguf(metadata: Metadata) -> dict[str, Any]:
    config, original = mistral_from_gguf(metadata), "original_max_position_embeddings"
    if config["rope_parameters"]["rope_type"] == "yarn":  # To this family, that word means another scaling.
        raise UnsupportedError("its RoPE is scaled by YaRN")
    return config | {original: config["rope_parameters"][original]}


PHI3 = Family(
    layer=_layer,
    fields={"sliding_window": COUNT},
    defaults={"rms_norm_eps": 1e-5, "original_max_position_embeddings": 4096},
    gguf=GgufForm(
        architectures=("phi3",),
        config=_from_gguf,
        names={"self_attn.qkv_proj": "attn_qkv", "mlp.gate_up_proj": "ffn_up"},
    ),
)
