"""Random checkpoints that see and that a GGUF file can hold, and the check that such a file is the same model."""

import json
import shutil
from unittest import mock

import numpy as np
from safetensors.numpy import load_file, save_file

from openllm.models.gguf.mmproj import open_mmproj
from openllm.models.vision.families import folder_vision
from openllm.runners.fused import load_fused
from openllm.runners.fused.encoder import finish
from openllm.runners.fused.tower import load_tower
from openllm_core.backend import ModelFiles
from openllm_core.engine_config import EngineConfig
from tests.runners.fused.test_fused import logits_of
from tests.support import families
from tests.support.towers import SEEING, noise, seeing_checkpoint

# Sizes are whole blocks of 32. What a file has no key for is as in the published models.
_SIZES = {"hidden_size": 32, "intermediate_size": 64}
_SIGLIP = {**_SIZES, "num_attention_heads": 4}
_HALVES = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
_WINDOWS = {"sliding_window": 19, "head_dim": 16}
_GEMMA3 = {**_WINDOWS, "query_pre_attn_scalar": 16, "num_hidden_layers": 7}
_GEMMA3["rope_scaling"] = {"rope_type": "linear", "factor": 8.0}
_LARGE = {**_WINDOWS, "global_head_dim": 32, "layer_types": ["sliding_attention", "full_attention"]}
_LARGE |= {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "use_bidirectional_attention": "vision"}
_SMALL = {name: value for name, value in families.SMALL_GEMMA4.items() if name not in families.ODD}
_SMALL |= {"hidden_size_per_layer_input": 32, "vocab_size_per_layer_input": 320}
_POOLED = {"pooling_kernel_size": 3}
_GEMMA4_TOWER = {**_SIZES, **_POOLED, "position_embedding_size": 840}
_GEMMA4_IMAGES = {**_POOLED, "max_soft_tokens": 280, "image_mean": [0.0] * 3, "image_std": [1.0] * 3}
_QWEN = {**families.DELTA_NET, "linear_value_head_dim": 16, "num_hidden_layers": 3, "full_attention_interval": 2}
_QWEN["rope_parameters"] = {"rope_type": "default", "rope_theta": 50.0, "partial_rotary_factor": 0.5}
_QWEN["rope_parameters"] |= {"mrope_section": [2, 1, 1], "mrope_interleaved": True}
_QWEN_TOWER = {**_SIZES, "num_heads": 4, "out_hidden_size": 64}
_QWEN_IMAGES = {**_HALVES, "size": {"shortest_edge": 64 * 8**2, "longest_edge": 4096 * 8**2}}

CASES = {
    "idefics3": ({}, _SIGLIP, {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.3, 0.2, 0.1]}),
    "smolvlm": ({}, _SIGLIP, _HALVES),
    "gemma3": (_GEMMA3, _SIGLIP, {**_HALVES, "image_seq_length": 25}),
    "gemma4": (_SMALL, _GEMMA4_TOWER, _GEMMA4_IMAGES),
    "gemma4, large": ({**_LARGE, "hidden_size_per_layer_input": 0}, _GEMMA4_TOWER, _GEMMA4_IMAGES),
    "gemma4_unified": (_LARGE, {**_POOLED, "mm_embed_dim": 32, "output_proj_dims": 32}, _GEMMA4_IMAGES),
    "qwen3_5": (_QWEN, _QWEN_TOWER, _QWEN_IMAGES),
    "qwen3_5_moe": ({**_QWEN, "num_experts": 5, "shared_expert_intermediate_size": 64}, _QWEN_TOWER, _QWEN_IMAGES),
}
"""The text model's config, and changes to those of the tower and the processor."""
_CONFIG = EngineConfig(kv_cache_dtype="float32", threads=1)


def convertible_checkpoint(path, name):
    usual, (text, tower, preparation) = SEEING[name], CASES[name]
    own = usual._replace(text=(usual.text[0], text), tower=usual.tower | tower)
    with mock.patch.dict(SEEING, {name: own}):
        return seeing_checkpoint(path, name, **preparation)


def as_published(folder):
    """A copy for a converter, which knows the published checkpoints. transformers now writes some things otherwise."""
    copy = shutil.copytree(folder, folder.with_name("published"))
    config = json.loads((folder / "config.json").read_bytes())
    text = config["text_config"]
    if config["model_type"] in ("idefics3", "smolvlm"):
        text["architectures"] = ["LlamaForCausalLM"]
    elif config["model_type"] == "gemma4_unified":
        config["audio_config"] = {"audio_embed_dim": 32}
    elif config["model_type"] == "gemma4":
        heads = text | next(iter(text.pop("per_layer_config").values()))
        text |= {"global_head_dim": heads["head_dim"], "num_global_key_value_heads": heads["num_key_value_heads"]}
    elif config["model_type"] == "gemma3":
        # Ollama's has the heads of the published depths, or else these.
        config |= {name: text[name] for name in ("num_attention_heads", "num_key_value_heads")}
        tensors = load_file(file := copy / "model.safetensors")
        save_file({name.replace("tower.", "tower.vision_model."): each for name, each in tensors.items()}, file)
    (copy / "config.json").write_text(json.dumps(config))
    return copy


def tower_error(folder, model, mmproj):
    """How far the file's rows for an image are from the checkpoint's, as a share of their size."""
    expected, found = folder_vision(folder), open_mmproj(model, mmproj)
    for rule in ("image_token_id", "lookup_id", "both_ways", "rope_sections"):
        assert getattr(found.vision, rule) == getattr(expected, rule), rule
    prepared, other = (each.processor.prepare(noise(50, 31)) for each in (expected, found.vision))
    assert prepared.text == other.text
    towers = (
        load_tower(expected, ModelFiles(folder, folder.with_name("cache")), _CONFIG),
        load_tower(found.vision, _files(mmproj or model), _CONFIG, found.open_checkpoint),
    )
    exact, rows = (finish(tower.encode(each.inputs)) for tower, each in zip(towers, (prepared, other), strict=True))
    return np.linalg.norm(rows - exact) / np.linalg.norm(exact)


def text_error(folder, model):
    runners = (load_fused(_files(each), _CONFIG, {}, with_tower=False) for each in (folder, model))
    exact, logits = (logits_of(runner, [*range(5, 105)])[:, :256] for runner in runners)
    return np.linalg.norm(logits - exact) / np.linalg.norm(exact)


def _files(path):
    return ModelFiles(path, path.with_name(f"{path.name}-cache"))
