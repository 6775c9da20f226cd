"""Gemma 4, whose full layers have larger heads than those with a window.

The small sizes have an embedding for each layer, and late layers that read earlier ones' keys and values. The large
ones use their keys as values in the full layers, and one has experts beside its dense blocks.
"""

from typing import Any

import attrs

from openllm.models.blocks import (
    FULL,
    NUM_EXPERTS,
    SLIDING,
    activation,
    attention,
    dense,
    experts,
    head_size,
    in_layer,
    norm,
    product,
    slides,
    with_head_norms,
)
from openllm.models.config_values import COUNT, OBJECT, SIZE, SWITCH, Config, typed_values
from openllm.models.description import (
    Activation,
    Attention,
    Block,
    Body,
    Layer,
    LayerEmbedding,
    Parallel,
    Part,
    Product,
    Vector,
)
from openllm.models.family import Family
from openllm.models.gemma2 import GEMMA_DEFAULTS, GEMMA_FIELDS, GEMMA_GGUF_NAMES, around_gemma, gemma_layer
from openllm.models.gguf.configs import epsilon, ropes_by_layer_type, sizes_config, window_config
from openllm.models.gguf.form import GgufForm
from openllm.models.gguf.metadata import Metadata
from openllm.models.rope import parameters_for, read_rope
from openllm.weights.naming import Naming
from openllm_core.exceptions import UnsupportedError

_HEAD_FIELDS = dict.fromkeys(("head_dim", "num_key_value_heads"), SIZE)


def _layer(config: Config, index: int) -> Layer:
    gating, mixer = activation(config["hidden_activation"]), _attention(config, index)
    is_wide = mixer.source is not None and config.get("use_double_wide_mlp")
    feed_forward: Body = dense(config, index, gating, width=config["intermediate_size"] * (2 if is_wide else 1))
    first, second = gemma_layer(config, index, mixer, feed_forward, offset=0.0).blocks
    if config.get("enable_moe_block"):
        beside = second._replace(post_norm=norm(config, index, "post_feedforward_layernorm_1"))
        second = Block(None, Parallel((beside, _experts(config, index, gating))), second.post_norm)
    last = [_layer_embedding(config, index, gating)] if config.get("hidden_size_per_layer_input") else []
    return Layer((first, second, *last), Vector(in_layer(index, "layer_scalar"), 1))


def _slides(config: Config, index: int) -> bool:
    return slides(config, index, bool((index + 1) % 6)) and index < config["num_hidden_layers"] - 1


def _with_own_heads(config: Config, index: int) -> Config:
    if "per_layer_config" in config:
        keys = (str(index).zfill(width) for width in range(1, 10))  # transformers pads them with zeros.
        own: Any = next((config["per_layer_config"][key] for key in keys if key in config["per_layer_config"]), {})
        if not isinstance(own, dict) or own.keys() - _HEAD_FIELDS.keys():
            raise UnsupportedError("it does not know this per_layer_config")
        return config.updated(typed_values(own, _HEAD_FIELDS, config.file))
    if _slides(config, index):
        return config
    num_kv_heads = config.get("attention_k_eq_v") and config.get("num_global_key_value_heads")
    return config.updated(
        {"head_dim": config["global_head_dim"], "num_key_value_heads": num_kv_heads or config["num_key_value_heads"]}
    )


def _attention(config: Config, index: int) -> Attention:
    has_window, own = _slides(config, index), _with_own_heads(config, index)
    rope = read_rope(own, head_size(own), parameters_for(config, SLIDING if has_window else FULL))
    mixer = with_head_norms(config, index, attention(own, index, rope, has_window=has_window))
    mixer = mixer._replace(scale=1.0, normalizes_values=True)
    first_shared = config["num_hidden_layers"] - config["num_kv_shared_layers"]
    if index < first_shared:
        num_parts = 2 if config.get("attention_k_eq_v") and not has_window else 3
        return mixer._replace(qkv=mixer.qkv._replace(parts=mixer.qkv.parts[:num_parts]))
    source = next((at for at in reversed(range(first_shared)) if _slides(config, at) == has_window), None)
    if source is None or _attention(config, source)[:3] != mixer[:3]:
        raise UnsupportedError(f"layer {index} has no earlier one whose keys and values it can read")
    return mixer._replace(qkv=mixer.qkv._replace(parts=mixer.qkv.parts[:1]), key_norm=None, source=source)


def _experts(config: Config, index: int, gating: Activation) -> Block:
    if missing := [name for name in ("num_experts", "top_k_experts", "moe_intermediate_size") if name not in config]:
        raise config.error(f"enable_moe_block needs {missing[0]}")
    count, hidden = config["num_experts"], config["hidden_size"]
    mixture = experts(config, index, count, config["top_k_experts"], gating, width=config["moe_intermediate_size"])
    mixture = mixture._replace(
        router_norm=Vector(in_layer(index, "router.scale"), hidden, factor=hidden**-0.5),
        scales=Vector(in_layer(index, "router.per_expert_scale"), count),
    )
    before, after = (norm(config, index, f"{name}_feedforward_layernorm_2") for name in ("pre", "post"))
    return Block(before, mixture, after)


def _layer_embedding(config: Config, index: int, gating: Activation) -> Block:
    hidden, size = config["hidden_size"], config["hidden_size_per_layer_input"]
    body = LayerEmbedding(
        gate=product(index, "", hidden, per_layer_input_gate=size),
        down=product(index, "", size, per_layer_projection=hidden),
        activation=gating,
        projection=Product(
            hidden, (Part("model.per_layer_model_projection", range(index * size, (index + 1) * size)),)
        ),
        projection_norm=Vector("model.per_layer_projection_norm.weight", size),
    )
    return Block(None, body, norm(config, index, "post_per_layer_input_norm"))


def _around_layers(config: Config) -> dict[str, Any]:
    size, num_layers = config.get("hidden_size_per_layer_input", 0), config["num_hidden_layers"]
    if size and config["vocab_size_per_layer_input"] != config["vocab_size"]:
        raise UnsupportedError("its two embeddings have different vocabularies")
    shared = range(num_layers - config["num_kv_shared_layers"], num_layers)
    unused = [in_layer(index, f"self_attn.{name}") for index in shared for name in ("k_proj", "v_proj", "k_norm")]
    return around_gemma(config, offset=0.0) | {"layer_embedding_size": size, "unused": tuple(unused)}


def _from_gguf(metadata: Metadata) -> dict[str, Any]:
    config = sizes_config(metadata) | window_config(metadata, period=6)
    sizes = {FULL: config["head_dim"], SLIDING: metadata.size("attention.key_length_swa")}
    for key in ("attention.value_length_swa", "rope.dimension_count_swa"):
        metadata.expect(key, sizes[SLIDING])
    kinds, num_shared = config["layer_types"], metadata.get("attention.shared_kv_layers", 0)
    widths, first_shared = metadata.by_layer("feed_forward_length"), metadata.num_layers - num_shared
    if kinds[-1] != FULL or set(widths[:first_shared]) != {widths[0]} or widths[-1] not in (widths[0], 2 * widths[0]):
        raise UnsupportedError("its layers are not arranged as Gemma 4's are")
    heads = zip(kinds, metadata.by_layer("attention.head_count_kv"), strict=True)
    return (
        config
        | _experts_from_gguf(metadata)
        | {
            "per_layer_config": {
                str(index): {"head_dim": sizes[kind], "num_key_value_heads": count}
                for index, (kind, count) in enumerate(heads)
            },
            "attention_k_eq_v": _takes_keys_as_values(metadata, kinds.index(FULL)),
            "num_kv_shared_layers": num_shared,
            "intermediate_size": widths[0],
            "use_double_wide_mlp": widths[-1] != widths[0],
            "hidden_size_per_layer_input": metadata.get("embedding_length_per_layer_input", 0),
            "vocab_size_per_layer_input": config["vocab_size"],
            "rms_norm_eps": epsilon(metadata),
            "rope_parameters": ropes_by_layer_type(metadata),
            "final_logit_softcapping": metadata.get("final_logit_softcapping", 0.0) or None,
        }
    )


def _takes_keys_as_values(metadata: Metadata, index: int) -> bool:
    """No key tells. A full layer then has no values' matrix, alone or joined to the others."""
    return not {f"blk.{index}.attn_v.weight", f"blk.{index}.attn_qkv.weight"} & metadata.file.tensors.keys()


def _experts_from_gguf(metadata: Metadata) -> dict[str, Any]:
    keys = {"num_experts": "count", "top_k_experts": "used_count", "moe_intermediate_size": "feed_forward_length"}
    if not metadata.has_tensor("ffn_gate_inp.weight"):
        metadata.ignore(*(f"expert_{key}" for key in keys.values()))
        return {}
    return {"enable_moe_block": True, **{field: metadata.size(f"expert_{key}") for field, key in keys.items()}}


_GGUF_NAMES = {
    **GEMMA_GGUF_NAMES,
    **{f"post_feedforward_layernorm_{number}": f"post_ffw_norm_{number}" for number in (1, 2)},
    "pre_feedforward_layernorm_2": "pre_ffw_norm_2",
    "router.scale": "ffn_gate_inp.scale",
    "router.per_expert_scale": "ffn_down_exps.scale",
    "layer_scalar": "layer_output_scale.weight",
    "per_layer_input_gate": "inp_gate",
    "per_layer_projection": "proj",
    "post_per_layer_input_norm": "post_norm",
    "model.embed_tokens_per_layer": "per_layer_token_embd",
    "model.per_layer_model_projection": "per_layer_model_proj",
    "model.per_layer_projection_norm": "per_layer_proj_norm",
}

GEMMA4_UNIFIED = Family(
    layer=_layer,
    fields={
        **GEMMA_FIELDS,
        **dict.fromkeys(("global_head_dim", "num_global_key_value_heads"), SIZE),
        **dict.fromkeys(("attention_k_eq_v", "use_double_wide_mlp"), SWITCH),
        "num_kv_shared_layers": COUNT,
        "per_layer_config": OBJECT,
    },
    defaults={
        **GEMMA_DEFAULTS,
        "sliding_window": 1024,
        "global_head_dim": 512,
        "num_kv_shared_layers": 0,
        "rope_parameters": {
            SLIDING: {"rope_theta": 1e4},
            FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
        },
    },
    around_layers=_around_layers,
)
GEMMA4 = attrs.evolve(
    GEMMA4_UNIFIED,
    fields={
        **GEMMA4_UNIFIED.fields,
        **dict.fromkeys(("num_experts", "top_k_experts"), NUM_EXPERTS),
        **dict.fromkeys(("moe_intermediate_size", "vocab_size_per_layer_input"), SIZE),
        "hidden_size_per_layer_input": COUNT,
        "enable_moe_block": SWITCH,
    },
    defaults={
        **GEMMA4_UNIFIED.defaults,
        "sliding_window": 512,
        "hidden_size_per_layer_input": 256,
        "vocab_size_per_layer_input": 262144,
    },
    naming=Naming({"experts": "mlp.experts", "router.proj": "mlp.router"}),
    gguf=GgufForm(architectures=("gemma4",), config=_from_gguf, names=_GGUF_NAMES, may_be_multimodal=True),
)
