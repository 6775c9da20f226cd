"""A tiny checkpoint for each variation that the fused runner computes, with settings that make it show."""

import transformers

from tests.support.tiny import tiny_checkpoint, tiny_config

ODD = {"hidden_size": 54, "intermediate_size": 77, "num_attention_heads": 9, "num_key_value_heads": 3, "head_dim": 6}
SLIDING = {"use_sliding_window": True, "sliding_window": 9}
SHORT = {"original_max_position_embeddings": 64}
LONGROPE = {
    "rope_type": "longrope",
    "short_factor": [1, 1.5, 2, 3],
    "long_factor": [2.0, 5.0, 9.0, 4.0],
    "partial_rotary_factor": 0.5,
}
EXPERTS = {"num_local_experts": 5, "num_experts_per_tok": 3}
GRANITE = {
    **ODD,
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.7,
    "residual_multiplier": 0.6,
    "logits_scaling": 2.5,
    "attention_bias": True,
}
GEMMA = {**ODD, "head_dim": 10, "sliding_window": 19, "final_logit_softcapping": 2.0}
GEMMA3 = {**GEMMA, "num_hidden_layers": 4, "sliding_window_pattern": 3, "query_pre_attn_scalar": 7}
GEMMA4 = {**GEMMA, "global_head_dim": 24, "layer_types": ["sliding_attention", "full_attention"]}
LARGE_GEMMA4 = {**GEMMA4, "attention_k_eq_v": True, "num_global_key_value_heads": 1}
SMALL_GEMMA4 = {
    **GEMMA4,
    "num_hidden_layers": 5,
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "hidden_size_per_layer_input": 13,
    "vocab_size_per_layer_input": 259,
    "layer_types": [f"{kind}_attention" for kind in ("sliding", "full", "sliding", "sliding", "full")],
}
GEMMA4_EXPERTS = {"enable_moe_block": True, "num_experts": 5, "top_k_experts": 2, "moe_intermediate_size": 21}
DELTA_NET = {
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 10,
    "linear_value_head_dim": 22,
}
QWEN3_5 = {**ODD, **DELTA_NET, "head_dim": 24, "num_hidden_layers": 3, "full_attention_interval": 2}
SHARED_EXPERT = {"num_experts": 5, "moe_intermediate_size": 21, "shared_expert_intermediate_size": 19}
QWEN4 = {**QWEN3_5, "hc_count": 3, "hc_lowrank": 7, "partial_rotary_factor": 0.25, "indexer_head_dim": 10}
# With few heads some groups would tie at 0, and torch breaks ties as it likes.
QWEN4 |= {"indexer_n_heads": 24, "indexer_budget": 12}
NGRAMS = {"ple_layer_ids": [1, 3], "ple_embed_dim": 30, "heads_per_ngram": 3, "ngram_vocab_size_base": 50}
NGRAMS |= {"split_ngram_parts": 4, "eos_token_id": [7, 2]}
LFM = {
    "hidden_size": 150,
    "num_attention_heads": 3,
    "num_key_value_heads": 1,
    "num_hidden_layers": 3,
    "conv_bias": True,
}
LFM["layer_types"] = ["conv", "full_attention", "conv"]
LFM3 = {**LFM, "num_hidden_layers": 5, "layer_types": None, "sliding_window": 19, "attention_bias": True}
GRANITE4 = {**GRANITE, "num_hidden_layers": 3, "layer_types": ["mamba", "attention", "mamba"], "mamba_proj_bias": True}
GRANITE4 |= {"mamba_n_heads": 6, "mamba_n_groups": 2, "mamba_d_state": 10, "mamba_chunk_size": 32}
GRANITE4["shared_intermediate_size"] = 19
NEMOTRON = {**ODD, "hybrid_override_pattern": "M-*ME", "mamba_num_heads": 6, "mamba_head_dim": 22, "n_groups": 3}
NEMOTRON |= {"ssm_state_size": 10, "chunk_size": 32, "moe_shared_expert_intermediate_size": 19}
NEMOTRON_EXPERTS = {"n_routed_experts": 12, "n_group": 4, "topk_group": 2, "num_experts_per_tok": 3}
NEMOTRON_EXPERTS |= {"moe_latent_size": 25, "routed_scaling_factor": 2.5, "mlp_bias": True, "use_bias": True}

HYBRIDS = {
    "qwen3_5": ("qwen3_5_text", {**QWEN3_5, "attention_bias": True}),
    "qwen3_5, multimodal": ("qwen3_5_text", {**QWEN3_5, "num_hidden_layers": 2, "linear_key_head_dim": 32}, "qwen3_5"),
    "qwen3_5_moe": ("qwen3_5_moe_text", {**QWEN3_5, **SHARED_EXPERT, "dtype": "bfloat16"}),
    "qwen3_5_moe, multimodal": ("qwen3_5_moe_text", {**QWEN3_5, **SHARED_EXPERT}, "qwen3_5_moe"),
    "qwen4": ("qwen4_text", {**QWEN4, "output_gate_type": "sigmoid", "num_hidden_layers": 4}),
    "qwen4, multimodal": ("qwen4_text", {**QWEN4, "indexer_compress_ratio": 3}, "qwen4"),
    "qwen4_moe": ("qwen4_moe_text", {**QWEN4, **SHARED_EXPERT, **NGRAMS, "norm_topk_prob": False}),
    "qwen4_moe, multimodal": (
        "qwen4_moe_text",
        {**QWEN4, **SHARED_EXPERT, **NGRAMS, "ngram_size": 6, "ple_conv_kernel_size": 5},
        "qwen4_moe",
    ),
    "lfm2": ("lfm2", {**LFM, "block_multiple_of": 7, "block_ffn_dim_multiplier": 1.3}),
    "lfm2_moe": ("lfm2_moe", {**LFM, "num_dense_layers": 1, "routed_scaling_factor": 1.7}),
    "lfm3": ("lfm3", LFM3),
    "lfm3, plain": ("lfm3", {**LFM, "use_sandwich_norm": False, "use_attention_gate": False, "conv_L_cache": 1}),
    "granitemoehybrid": ("granitemoehybrid", {**GRANITE4, **EXPERTS, "time_step_limit": [0.9, 1.6]}),
    "granitemoehybrid, dense": (
        "granitemoehybrid",
        {**GRANITE4, "num_local_experts": 0, "num_experts_per_tok": 0, "position_embedding_type": "rope"},
    ),
    "granitemoehybrid, no attention": ("granitemoehybrid", {**GRANITE4, "layer_types": None, "use_cache": False}),
    "nemotron_h": ("nemotron_h", {**NEMOTRON, "norm_topk_prob": False, "use_conv_bias": False}),
    "nemotron_h, latent experts": ("nemotron_h", {**NEMOTRON, **NEMOTRON_EXPERTS}),
}


def rope(kind, **parameters):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 500.0, "factor": 8.0, **parameters}}


MINISTRAL3 = {**ODD, **rope("yarn", llama_4_scaling_beta=0.5, original_max_position_embeddings=20)}
MINISTRAL3["max_position_embeddings"] = 160

MODELS = {
    "llama": ("llama", {}),
    "llama, odd sizes and biases": ("llama", {**ODD, "attention_bias": True, "mlp_bias": True, "dtype": "bfloat16"}),
    "llama, tied, one KV head": ("llama", {"tie_word_embeddings": True, "num_key_value_heads": 1, "dtype": "float16"}),
    "llama, no shared heads": ("llama", {"num_key_value_heads": 4, "head_dim": 40}),
    "llama, multimodal": ("llama", ODD, "idefics3"),
    "llama3 rope": ("llama", rope("llama3", low_freq_factor=1.0, high_freq_factor=4.0, **SHORT)),
    "linear rope": ("llama", rope("linear")),
    "dynamic rope": ("llama", rope("dynamic")),
    "yarn rope": ("qwen2", rope("yarn", **SHORT)),
    "yarn rope with mscale": ("llama", rope("yarn", mscale=3.0, mscale_all_dim=0.5, **SHORT)),
    "mistral": ("mistral", {"sliding_window": 20}),
    "qwen2": ("qwen2", {**SLIDING, "max_window_layers": 1, "dtype": "bfloat16"}),
    "qwen3": ("qwen3", {"head_dim": 24}),
    "smollm3": ("smollm3", {**SLIDING, "no_rope_layer_interval": 2}),
    "phi3": ("phi3", {"sliding_window": 33, "intermediate_size": 77}),
    "phi3, longrope": ("phi3", {"rope_parameters": LONGROPE, "original_max_position_embeddings": 50}),
    "granite": ("granite", {**GRANITE, "mlp_bias": True}),
    "granitemoe": ("granitemoe", {**GRANITE, **EXPERTS, "dtype": "bfloat16"}),
    "mixtral": ("mixtral", {**ODD, **EXPERTS, "sliding_window": 20}),
    "qwen3_moe": ("qwen3_moe", {**ODD, **EXPERTS, **SLIDING, "moe_intermediate_size": 21, "attention_bias": True}),
    "qwen3_moe, some dense": (
        "qwen3_moe",
        {"num_hidden_layers": 4, "decoder_sparse_step": 2, "mlp_only_layers": [1], "norm_topk_prob": True},
    ),
    "gpt_oss": ("gpt_oss", {**ODD, **EXPERTS, "sliding_window": 19, "swiglu_limit": 0.9, "swiglu_alpha": 1.3}),
    "ministral3": ("ministral3", MINISTRAL3),
    "ministral3, multimodal": ("ministral3", MINISTRAL3, "mistral3"),
    "gemma2": ("gemma2", {**GEMMA, "attn_logit_softcapping": 1.5, "query_pre_attn_scalar": 7, "attention_bias": True}),
    "gemma3": ("gemma3_text", {**GEMMA3, "rope_scaling": {"rope_type": "linear", "factor": 8.0}}),
    "gemma3, multimodal": ("gemma3_text", GEMMA3, "gemma3"),
    "gemma4, small": ("gemma4_text", SMALL_GEMMA4),
    "gemma4, small, multimodal": ("gemma4_text", SMALL_GEMMA4, "gemma4"),
    "gemma4, dense": ("gemma4_text", {**LARGE_GEMMA4, "hidden_size_per_layer_input": 0, "attention_bias": True}),
    "gemma4, experts": ("gemma4_text", {**LARGE_GEMMA4, **GEMMA4_EXPERTS, "hidden_size_per_layer_input": 0}),
    "gemma4_unified": ("gemma4_unified_text", LARGE_GEMMA4),
    "gemma4_unified, multimodal": ("gemma4_unified_text", LARGE_GEMMA4, "gemma4_unified"),
    **HYBRIDS,
}
"""The model type, its settings, and the multimodal type around it, if any."""

_TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
_TOWERS = {
    **{name: {**_TOWER, "image_size": 32, "patch_size": 2} for name in ("gemma3", "idefics3")},
    "mistral3": {**_TOWER, "model_type": "pixtral", "head_dim": 8, "image_size": 32, "patch_size": 2},
    "gemma4": {**_TOWER, "num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 8},
    **{name: {**_TOWER, "depth": 1, "num_heads": 2} for name in ("qwen3_5", "qwen3_5_moe", "qwen4", "qwen4_moe")},
}


def family_checkpoint(path, name, **changes):
    model_type, options, *outer = MODELS[name]
    if not outer:
        return tiny_checkpoint(path, model_type, **options | changes)
    text = tiny_config(model_type, **options | changes)
    config = transformers.CONFIG_MAPPING[outer[0]](text_config=text, vision_config=_TOWERS.get(outer[0]))
    return tiny_checkpoint(path, config)
