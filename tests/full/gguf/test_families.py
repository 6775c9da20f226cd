"""A random checkpoint of each family goes through llama.cpp's own converter, and must then equal transformers."""

import json
import shutil

import numpy as np
import pytest

from openllm.models.families import FAMILIES
from openllm.models.gguf.reading import FORMS, open_gguf
from openllm.runners.fused import load_fused
from openllm.weights.adapters import read_adapter
from openllm_core.backend import ModelFiles
from openllm_core.engine_config import EngineConfig
from tests.runners.fused.test_fused import logits_of
from tests.support import families
from tests.support.exactness import Harness, alone, chunked
from tests.support.families import EXPERTS, LONGROPE, SHORT, rope
from tests.support.tiny import tiny_adapter, tiny_checkpoint

# Sizes are whole blocks of 32. A GGUF file has no place for some settings, which therefore stay at their usual values.
GRANITE = {name: value for name, value in families.GRANITE.items() if name not in families.ODD}
GEMMA = {"sliding_window": 19, "final_logit_softcapping": 2.0, "head_dim": 24, "query_pre_attn_scalar": 24}
GEMMA4 = {"sliding_window": 19, "final_logit_softcapping": 2.0, "global_head_dim": 32, "hidden_size_per_layer_input": 0}
GEMMA4["layer_types"] = ["sliding_attention", "full_attention"]
LARGE_GEMMA4 = {**GEMMA4, "attention_k_eq_v": True, "num_global_key_value_heads": 1}
SMALL_GEMMA4 = {name: value for name, value in families.SMALL_GEMMA4.items() if name not in families.ODD}
QWEN3_5 = {**families.DELTA_NET, "linear_value_head_dim": 16, "num_hidden_layers": 3, "full_attention_interval": 2}
SHARED_EXPERT = {"num_experts": 5, "shared_expert_intermediate_size": 64}
QWEN4 = {**QWEN3_5, **SHARED_EXPERT, "hc_count": 3, "hc_lowrank": 32, "partial_rotary_factor": 0.25}
QWEN4 |= {"indexer_head_dim": 10, "indexer_n_heads": 24, "indexer_budget": 12, "output_gate_type": "sigmoid"}
NGRAMS = {**families.NGRAMS, "ple_layer_ids": [1], "eos_token_id": 7}
LFM = {"num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"]}
GRANITE4 = {**GRANITE, "num_hidden_layers": 3, "layer_types": ["mamba", "attention", "mamba"], "mamba_n_heads": 4}
GRANITE4 |= {"mamba_n_groups": 2, "mamba_d_state": 10, "mamba_chunk_size": 32, "shared_intermediate_size": 32}
NO_EXPERTS = {"num_local_experts": 0, "num_experts_per_tok": 0, "shared_intermediate_size": 96}
ONLY_ATTENTION = {"layer_types": ["attention"] * 3, "position_embedding_type": "rope"}
NEMOTRON = {"mamba_num_heads": 6, "mamba_head_dim": 32, "n_groups": 3, "ssm_state_size": 10, "chunk_size": 32}
NEMOTRON |= {"head_dim": 24, "moe_shared_expert_intermediate_size": 64}
NEMOTRON_EXPERTS = {"n_routed_experts": 12, "n_group": 4, "topk_group": 2, "num_experts_per_tok": 3}
NEMOTRON_EXPERTS |= {"moe_latent_size": 32, "routed_scaling_factor": 2.5, "hybrid_override_pattern": "M*EM"}
MINISTRAL3 = rope("yarn", llama_4_scaling_beta=0.5, original_max_position_embeddings=20, mscale=1.0, mscale_all_dim=0.6)

CASES = {
    "llama": ("llama", {"attention_bias": True, "mlp_bias": True, "head_dim": 24}),
    "llama, tied": ("llama", {"tie_word_embeddings": True, "num_key_value_heads": 1}),
    "llama3 rope": ("llama", rope("llama3", low_freq_factor=1.0, high_freq_factor=4.0, **SHORT)),
    "linear rope": ("llama", rope("linear")),
    "yarn rope": ("qwen2", rope("yarn", beta_fast=8.0, **SHORT)),
    "mistral": ("mistral", {"sliding_window": None}),
    "mixtral": ("mixtral", EXPERTS),
    "ministral3": ("ministral3", {**MINISTRAL3, "max_position_embeddings": 160}),
    "smollm3": ("smollm3", {"num_hidden_layers": 4, "no_rope_layer_interval": 3}),
    "qwen3": ("qwen3", {"head_dim": 24}),
    "qwen3_moe": ("qwen3_moe", {**EXPERTS, "norm_topk_prob": True}),
    "phi3": ("phi3", {"sliding_window": 33}),
    "phi3, longrope": ("phi3", {"rope_parameters": LONGROPE, "original_max_position_embeddings": 50}),
    "granite": ("granite", GRANITE),
    "granitemoe": ("granitemoe", {**GRANITE, **EXPERTS}),
    "granitemoehybrid": ("granitemoehybrid", {**GRANITE4, **EXPERTS}),
    "granitemoehybrid, dense": ("granitemoehybrid", {**GRANITE4, **NO_EXPERTS}),
    "granitemoehybrid, no mamba": ("granitemoehybrid", {**GRANITE4, **NO_EXPERTS, **ONLY_ATTENTION}),
    "granitemoehybrid, experts and no mamba": ("granitemoehybrid", {**GRANITE4, **EXPERTS, **ONLY_ATTENTION}),
    "gpt_oss": ("gpt_oss", {**EXPERTS, "sliding_window": 19}),
    "gemma2": ("gemma2", {**GEMMA, "attn_logit_softcapping": 1.5}),
    "gemma3": (
        "gemma3_text",
        {**GEMMA, "num_hidden_layers": 7, "rope_scaling": {"rope_type": "linear", "factor": 8.0}},
    ),
    "gemma4, small": ("gemma4_text", {**SMALL_GEMMA4, "hidden_size_per_layer_input": 32}),
    "gemma4, dense": ("gemma4_text", LARGE_GEMMA4),
    "gemma4, experts": ("gemma4_text", {**LARGE_GEMMA4, **families.GEMMA4_EXPERTS, "moe_intermediate_size": 32}),
    "gemma4_unified": ("gemma4_unified_text", {k: v for k, v in LARGE_GEMMA4.items() if "per_layer" not in k}),
    "qwen3_5": ("qwen3_5_text", QWEN3_5),
    "qwen3_5_moe": ("qwen3_5_moe_text", {**QWEN3_5, **SHARED_EXPERT}),
    "qwen4_moe": ("qwen4_moe_text", {**QWEN4, **NGRAMS}),
    "lfm2": ("lfm2", {**LFM, "block_multiple_of": 32, "block_ffn_dim_multiplier": 1.3}),
    "lfm2_moe": ("lfm2_moe", {**LFM, "num_dense_layers": 1}),
    "lfm3": ("lfm3", {"num_hidden_layers": 5, "layer_types": None, "sliding_window": 19}),
    "nemotron_h": ("nemotron_h", {**NEMOTRON, "hybrid_override_pattern": "M-*M"}),
    "nemotron_h, experts": ("nemotron_h", {**NEMOTRON, **NEMOTRON_EXPERTS}),
}
READ_AS = {"mistral": "llama", "gemma4_unified_text": "gemma4_text"}
CLASS_NAMES = {"qwen4_moe_text": "Qwen4ExpForCausalLM", "gemma4_unified_text": "Gemma4UnifiedForConditionalGeneration"}
NEMOTRON_LETTERS = {
    "linear_attention": "M",
    "mamba": "M",
    "full_attention": "*",
    "attention": "*",
    "mlp": "-",
    "moe": "E",
}


def as_published(config):
    """The converter knows the configs that were published, and transformers now writes some fields otherwise."""
    kind = config["model_type"]
    config["architectures"] = [CLASS_NAMES.get(kind, config["architectures"][0])]
    older = {"granitemoehybrid": {"full_attention": "attention", "linear_attention": "mamba"}}
    older["qwen4_moe_text"] = {"indexed_attention": "full_attention"}
    if kind in older:
        config["layer_types"] = [older[kind].get(each, each) for each in config["layer_types"]]
    if kind == "nemotron_h":
        pattern = config["hybrid_override_pattern"] = "".join(
            map(NEMOTRON_LETTERS.get, config.pop("layers_block_type"))
        )
        config["num_hidden_layers"] = len(pattern)
        for name in () if "E" in pattern else ("num_experts_per_tok", "n_routed_experts", "n_group", "topk_group"):
            del config[name]
    return config


@pytest.fixture
def convert(converter):
    def convert(folder, kind="ALL_F32", **options):
        copy = shutil.copytree(folder, folder.with_name(f"{kind}-{'-'.join(options)}"))
        config = as_published(json.loads((copy / "config.json").read_bytes()))
        (copy / "config.json").write_text(json.dumps(config))
        tokens = {"model": {"vocab": [""] * config["vocab_size"]}, "added_tokens": []}  # Gemma's counts them.
        (copy / "tokenizer.json").write_text(json.dumps(tokens))
        converter(copy, copy / "model.gguf", kind, **options)
        return min(copy.glob("*.gguf"))

    return convert


def build(name, tmp_path):
    model_type, options = CASES[name]
    return tiny_checkpoint(tmp_path / "model", model_type, **options)


def load(file, **adapters):
    adapters = {name: read_adapter(name, folder) for name, folder in adapters.items()}
    return load_fused(
        ModelFiles(file, file.parent / "cache"), EngineConfig(kv_cache_dtype="float32", threads=1), adapters
    )


def tensors_of(file):
    checkpoint = open_gguf(file).checkpoint
    tensors = {name: checkpoint.read(name).astype(np.float64) for name in checkpoint.shapes}
    for module, matrix in checkpoint.quantized.items():
        tensors[f"{module}.weight"] = np.concatenate(list(matrix.widened_slabs(range(matrix.shape[0]))))
    return tensors


def test_every_family_that_the_converter_knows_has_a_case():
    assert {model_type for model_type, _ in CASES.values()} == FAMILIES.keys() - {"qwen4_text"}
    assert FORMS.keys() == FAMILIES.keys() - {"qwen4_text", "gemma4_unified_text"}


@pytest.mark.parametrize("name", CASES)
def test_it_matches_transformers(name, tmp_path, convert):
    folder = build(name, tmp_path)
    file = convert(folder)
    assert open_gguf(file).checkpoint.config["model_type"] == READ_AS.get(CASES[name][0], CASES[name][0])
    harness = Harness(load(file), folder, tolerance=2e-5)
    alone(harness)
    chunked(harness)

    # The same weights, from a file that is quantised and split, and has joined whatever can be.
    exact, other = (
        tensors_of(file),
        convert(folder, "MOSTLY_Q8_0", fuse_qkv=True, fuse_gate_up_exps=True, split_max_tensors=9),
    )
    assert open_gguf(other).checkpoint.quantized
    rounded = tensors_of(other)
    assert rounded.keys() == exact.keys()
    for tensor, values in exact.items():
        assert np.abs(rounded[tensor] - values).max() <= np.abs(values).max() / 200, tensor
    # A random model magnifies rounding at some positions. A misplaced row or column spoils them all, by a third or so.
    expected, logits = (logits_of(load(each), [*range(5, 105)]) for each in (file, other))
    assert np.median(np.abs(logits - expected).max(axis=1) / np.ptp(expected, axis=1)) < 0.08


@pytest.mark.parametrize(
    ("name", "kind", "tolerance"),
    [
        *((name, "ALL_F32", 2e-5) for name in ("llama", "gemma4, small", "qwen3_5", "granitemoehybrid, dense")),
        ("llama", "MOSTLY_Q8_0", 0.04),
    ],
)
def test_it_runs_with_an_adapter_of_the_original(name, kind, tolerance, tmp_path, convert):
    """An adapter's rows are in transformers' order, whatever the converter did to the model's."""
    folder = build(name, tmp_path)
    modules = ["q_proj", "k_proj", "o_proj", *(["in_proj_qkv", "out_proj"] if name == "qwen3_5" else [])]
    adapter = tiny_adapter(tmp_path / "adapter", folder, target_modules=modules)
    harness = Harness(load(convert(folder, kind), own=adapter), folder, adapters={"own": adapter}, tolerance=tolerance)
    alone(harness)
    alone(harness, "own")
