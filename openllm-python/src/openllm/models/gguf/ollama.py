"""Ollama's own files of Gemma 3, Gemma 4 and Qwen3.5, seen as the model and the `mmproj` that llama.cpp would have.

Such a file holds the image tower among the model's tensors, and spells some keys and names in its own way.
"""

import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from openllm.weights.gguf.file import GgufFile

_OF_THE_TOWER = ("v.", "mm.", "model.vision_tower.")
_NOT_OF_THE_TEXT = (*_OF_THE_TOWER, "a.", "mtp.")
_KEYS_NOT_OF_THE_TEXT = re.compile(r"(vision|audio|mm)\..*|(image|vision_start|vision_end)_token_id")
_TOWER_KEYS = {"shortest_edge": "image_min_pixels", "longest_edge": "image_max_pixels"}

Keys = dict[str, Any]
"""Without their first word, which is the architecture."""


class _Form(NamedTuple):
    projector_type: str
    text_keys: Callable[[Keys, bool], Keys]
    """It is told whether the file has a tower."""
    renames: Mapping[str, str]
    """Each replaces a pattern in the tensors' names, in turn."""


def _gemma3_keys(keys: Keys, has_tower: bool) -> Keys:
    spellings = {"rope.global.freq_base": "rope.freq_base", "rope.local.freq_base": "rope.freq_base_swa"}
    if not has_tower and not spellings.keys() & keys.keys():
        return keys
    unsaid: Keys = {"attention.layer_norm_rms_epsilon": 1e-6, "rope.freq_base": 1e6}
    if has_tower:  # Just the sizes that see have their positions scaled.
        unsaid |= {"rope.scaling.type": "linear", "rope.scaling.factor": 8.0}
    return unsaid | {spellings.get(key, key): value for key, value in keys.items()}


def _qwen3_5_keys(keys: Keys, has_tower: bool) -> Keys:
    repeated = ["mrope_sections", "rope.mrope_section"]
    usual = [
        key for key in ("rope.mrope_interleaved", "ssm.v_head_reordered", "norm_top_k_prob") if keys.get(key) is True
    ]
    keys = {key: value for key, value in keys.items() if key not in (*repeated, *usual)}
    if isinstance(num_heads := keys.get("attention.head_count_kv"), np.ndarray):
        keys.setdefault("attention.recurrent_layers", num_heads == 0)
    return keys


_GEMMA3 = _Form(
    "gemma3",
    _gemma3_keys,
    {
        r"^v\.(patch|position)_embedding\.": r"v.\1_embd.",
        r"^v\.post_layernorm\.": "v.post_ln.",
        r"^(v\..*)\.layer_norm": r"\1.ln",
        r"^(v\..*)\.attn_output\.": r"\1.attn_out.",
        r"\.mlp\.fc1\.": ".ffn_up.",
        r"\.mlp\.fc2\.": ".ffn_down.",
        r"^mm\.mm_": "mm.",
    },
)
_GEMMA4 = _Form(
    "gemma4v",
    lambda keys, has_tower: keys,
    {r"\.ffn_gate_inp\.per_expert_scale$": ".ffn_down_exps.scale", r"^model\.vision_tower\.std_": "v.std_"},
)
_QWEN3_5 = _Form(
    "qwen3vl_merger",
    _qwen3_5_keys,
    {
        r"\.ssm_dt$": ".ssm_dt.bias",
        r"^v\.pos_embed\.": "v.position_embd.",
        r"^v\.patch_embed\.bias": "v.patch_embd.bias",
        r"^v\.merger\.norm\.": "v.post_ln.",
        r"^v\.merger\.linear_fc1\.": "mm.0.",
        r"^v\.merger\.linear_fc2\.": "mm.2.",
        r"\.mlp\.linear_fc1\.": ".ffn_up.",
        r"\.mlp\.linear_fc2\.": ".ffn_down.",
        r"^(v\..*)\.norm([12])\.": r"\1.ln\2.",
    },
)
_FORMS = {"gemma3": _GEMMA3, "gemma4": _GEMMA4, "qwen35": _QWEN3_5, "qwen35moe": _QWEN3_5}


def has_tower(file: GgufFile) -> bool:
    return "token_embd.weight" in file.tensors and any(name.startswith("v.") for name in file.tensors)


def text_within(file: GgufFile) -> GgufFile:
    """The language model. One that was made for llama.cpp comes out as it is."""
    architecture = file.get("general.architecture", str) or ""
    if (form := _FORMS.get(architecture)) is None:
        return file
    own = {key: value for key, value in _keys(file, architecture).items() if not _KEYS_NOT_OF_THE_TEXT.fullmatch(key)}
    metadata = {key: value for key, value in file.metadata.items() if not key.startswith(f"{architecture}.")}
    metadata |= {f"{architecture}.{key}": value for key, value in form.text_keys(own, has_tower(file)).items()}
    tensors = {
        _renamed(name, form): each for name, each in file.tensors.items() if not name.startswith(_NOT_OF_THE_TEXT)
    }
    return file.seen_as(metadata, tensors)


def tower_within(file: GgufFile) -> GgufFile | None:
    architecture = file.get("general.architecture", str) or ""
    if (form := _FORMS.get(architecture)) is None or not has_tower(file):
        return None
    metadata: Keys = {"general.architecture": "clip", "clip.projector_type": form.projector_type}
    keys = _keys(file, f"{architecture}.vision")
    metadata |= {f"clip.vision.{_TOWER_KEYS.get(key, key)}": value for key, value in keys.items()}
    side, patch_size = (file.get(f"{architecture}.vision.{key}_size", int) for key in ("image", "patch"))
    if side and patch_size and (num_tokens := file.get(f"{architecture}.mm.tokens_per_image", int) or 0) > 0:
        metadata["clip.vision.projector.scale_factor"] = round(side / patch_size / num_tokens**0.5)
    tensors = {_renamed(name, form): each for name, each in file.tensors.items() if name.startswith(_OF_THE_TOWER)}
    if "v.blk.0.attn_q.input_max" in tensors:
        tensors.pop("v.clamp_data", None)  # The same bounds once more.
    return file.seen_as(metadata, tensors)


def _keys(file: GgufFile, prefix: str) -> Keys:
    return {key[len(prefix) + 1 :]: value for key, value in file.metadata.items() if key.startswith(f"{prefix}.")}


def _renamed(name: str, form: _Form) -> str:
    for pattern, replacement in form.renames.items():
        name = re.sub(pattern, replacement, name)
    return name
