"""Tiny random checkpoints of transformers' image models, each with its own processor and a tokenizer of bytes."""

import inspect
import json
import re
import sys
from typing import NamedTuple

import numpy as np
import tokenizers
import torch
import transformers

from openllm.models.image_types import ONLY_WITH_IMAGES
from openllm.runners.seeing.processor import without_video
from tests.support.tiny import _SIZES, _randomise
from tests.support.towers import _TEMPLATE, _randomise_tower, noise

_VOCAB_SIZE = 512
_SMALL = _SIZES | {"max_position_embeddings": 16384, "vocab_size": _VOCAB_SIZE, "vocab_size_per_layer_input": 512}
_SMALL |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "sliding_window": 24, "depth": 2, "num_heads": 4}
_SMALL |= dict.fromkeys(["embed_dim", "out_hidden_size", "projection_dim", "d_model", "encoder_hidden_size"], 64)
_SMALL |= dict.fromkeys(["projector_hidden_size", "text_hidden_size", "mlp_dim", "shared_expert_intermediate_size"], 64)
_SMALL |= {"attention_heads": 4, "layers": 2, "encoder_layers": 2, "encoder_attention_heads": 4, "n_routed_experts": 4}
_SMALL |= {"deepstack_visual_indexes": [0], "fullatt_block_indexes": [1], "global_attn_indexes": [1]}
_WITHOUT_TEMPLATE = ("git", "got_ocr2")
_BY_LAYER = ("layer_types", "mlp_layer_types", "no_rope_layers")


class Recipe(NamedTuple):
    """What the defaults of a type's config and processors lack to fit each other."""

    config: dict = {}  # noqa: RUF012
    """By dotted names."""
    images: dict = {}  # noqa: RUF012
    processor: dict = {}  # noqa: RUF012
    written: str = "{}"
    """What the chat template writes for an image."""
    like: str | None = None
    """The type whose processor it has."""
    kind: str | None = None
    """The start of the name of its processor's class, if transformers does not map the type to it."""


def _mrope(*sections, **others):
    return {
        "text_config.rope_parameters": {"rope_type": "default", "rope_theta": 50.0, "mrope_section": sections, **others}
    }


def _square(size):
    return {"height": size, "width": size}


_CLIP = {"size": {"shortest_edge": 56}, "crop_size": _square(56)}
_LLAVA = {"patch_size": 14, "vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
_PINPOINTS = {"image_grid_pinpoints": [[56, 112], [112, 56], [112, 112]]}
_TILE = {"vision_config.image_size": 56}
_QWEN2 = Recipe(_mrope(2, 3, 3), written="<|vision_start|>{}<|vision_end|>")
_QWEN3 = _QWEN2._replace(images={"patch_size": 16})
_GLM = Recipe(_mrope(2, 3, 3, partial_rotary_factor=1.0), written="<|begin_of_image|>{}<|end_of_image|>")
_QUERIES = Recipe(_TILE | {"num_query_tokens": 4}, {"size": _square(56)}, {"num_query_tokens": 4})
_PIXTRAL = Recipe({}, {"patch_size": 14}, {"patch_size": 14, "spatial_merge_size": 2})
RECIPES = {
    "llava": Recipe(_TILE, _CLIP, _LLAVA),
    "vipllava": Recipe(_TILE | {"vision_feature_layers": [-2, -1]}, _CLIP, _LLAVA),
    "llava_next": Recipe(_TILE | _PINPOINTS, _CLIP | _PINPOINTS, _LLAVA),
    "llava_onevision": Recipe(_TILE | _PINPOINTS, {"size": _square(56)} | _PINPOINTS, {"num_image_tokens": 16}),
    "qwen2_vl": _QWEN2,
    "qwen2_5_vl": _QWEN2,
    "qwen3_vl": _QWEN3,
    "qwen3_vl_moe": _QWEN3._replace(like="qwen3_vl"),
    "glm4v": _GLM,
    "glm_ocr": _GLM._replace(like="glm4v"),
    "mistral3": _PIXTRAL,
    "internvl": Recipe(
        {"vision_config.image_size": [56, 56]}, {"size": _square(56), "max_patches": 4}, {"image_seq_length": 4}
    ),
    "lfm2_vl": Recipe({"text_config.layer_types": ["conv", "full_attention"]}, {"min_image_tokens": 4}),
    "paligemma": Recipe(_TILE, {"size": _square(56), "image_seq_length": 16}),
    "mllama": Recipe(
        _TILE
        | {"vision_config.intermediate_layers_indices": [0], "vision_config.vision_output_dim": 128}
        | {"vision_config.num_global_layers": 1, "text_config.cross_attention_layers": [1]},
        {"size": _square(56)},
    ),
    "blip-2": _QUERIES,
    "instructblip": _QUERIES,
    "idefics2": Recipe({"perceiver_config.resampler_n_latents": 4}, {}, {"image_seq_len": 4}),
    "idefics3": Recipe(
        {"vision_config.image_size": 128},
        {"size": {"longest_edge": 256}, "max_image_size": {"longest_edge": 128}},
        {"image_seq_len": 4},
    ),
    "aya_vision": Recipe(_TILE, {"size": _square(56), "max_patches": 4}, {"img_size": 56}),
    "llama4": Recipe(
        _TILE
        | {"vision_config.vision_output_dim": 64, "vision_config.intermediate_size": 256}
        | {"vision_config.projector_input_dim": 64, "vision_config.projector_output_dim": 64}
        | {"text_config.intermediate_size_mlp": 64, "text_config.moe_layers": [1]},
        {"size": _square(56), "max_patches": 4},
    ),
    **dict.fromkeys(["exaone4_5", "hyperclovax_vision_v2", "idefics", "lighton_ocr", "ovis2_5"], Recipe()),
    **dict.fromkeys(["cohere2_vision", "granite_docling", "hy_v4_vl", "video_llava", "git"], Recipe()),
    "got_ocr2": Recipe({"vision_config.output_channels": 16}, {"size": _square(1024)}),
    "kosmos-2": Recipe(like="clip", kind="Kosmos2"),
    "t5gemma2": Recipe({"encoder.mm_tokens_per_image": 4}, {}, {"image_seq_length": 4}),
    "florence2": Recipe(
        {f"vision_config.{name}": [size] * 4 for name, size in {"embed_dim": 32, "depths": 1, "num_heads": 4}.items()}
        | {"vision_config.num_groups": [4] * 4},
        {"size": _square(64), "do_center_crop": False, "image_seq_length": 5},
    ),
    "deepseek_vl": Recipe({"vision_config.image_size": 384}),
    "qianfan_ocr": Recipe(
        {"vision_config.image_size": [56, 56]},
        {"size": _square(56), "max_patches": 4},
        {"image_seq_length": 4},
        "<image>",
    ),
    "paddleocr_vl": _QWEN2,
    "glm46v": _GLM,
    "video_llama_3": Recipe(images={"patch_size": 16}),
    "minicpmv4_6": Recipe(images={"patch_size": 16, "scale_resolution": 128}),
    "blip": Recipe({"text_config.sep_token_id": 2}),
}


def image_checkpoint(path, model_type, **changes):
    """Returns the processor that it has saved there beside the model."""
    recipe, config_class = (
        RECIPES.get(model_type, Recipe())._replace(**changes),
        transformers.CONFIG_MAPPING[model_type],
    )
    processor = _processor(transformers.CONFIG_MAPPING[recipe.like or model_type], recipe)
    tokenizer = processor.tokenizer
    if model_type not in (*ONLY_WITH_IMAGES, *_WITHOUT_TEMPLATE):
        processor.chat_template = _TEMPLATE.replace("IMAGE", recipe.written.format(processor.image_token))
    processor.save_pretrained(path)
    saved = json.loads((path / "processor_config.json").read_text())
    if not transformers.utils.is_torchvision_available():
        saved.pop("video_processor", None)  # So transformers looks for the type's own.
    (path / "processor_config.json").write_text(json.dumps(saved))

    settings = _shrunk(config_class().to_dict(), _special_ids(processor))
    for name, value in recipe.config.items():
        part, _, field = name.rpartition(".")
        (settings[part] if part else settings)[field] = value
    if model_type == "mllama":  # As in the real one, the image's token has an embedding and no logit.
        settings["text_config"]["vocab_size"] = processor.image_token_id
        assert len(tokenizer) == processor.image_token_id + 1
    config = config_class(**settings)
    with torch.device("meta"):
        assert transformers.AutoModelForImageTextToText.from_config(config).num_parameters() < 3e7, "It is not tiny."
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(config).float()
    _randomise(model)
    _randomise_tower(model)
    model.save_pretrained(path)
    return processor


def _processor(config_class, recipe):
    named = recipe.kind and getattr(transformers, f"{recipe.kind}Processor")
    processor_class = named or transformers.PROCESSOR_MAPPING[config_class]
    kinds = transformers.IMAGE_PROCESSOR_MAPPING[config_class]
    images = (
        kinds["torchvision"]
        if transformers.utils.is_torchvision_available() and "torchvision" in kinds
        else kinds["pil"]
    )
    parts = {"image_processor": images(**recipe.images)}
    for name in processor_class.get_attributes():
        if "tokenizer" in name:
            parts[name] = _tokenizer(inspect.getsource(sys.modules[processor_class.__module__]) + repr(recipe.written))
        elif name == "video_processor":
            own = transformers.utils.is_torchvision_available() and transformers.VIDEO_PROCESSOR_MAPPING.get(
                config_class, None
            )
            parts[name] = own["torchvision"]() if own else transformers.BaseImageProcessor()
    return without_video(processor_class)(**parts, **recipe.processor)


def _tokenizer(source):
    """With the tokens that a processor's source spells, and those that it asks its tokenizer for."""
    vocabulary = ["<pad>", "<bos>", "<eos>", *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({token: at for at, token in enumerate(vocabulary)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    usual = {f"{role}_token": f"<{role}>" for role in ("pad", "bos", "eos")}
    asked = set(re.findall(r"tokenizer\.(\w+_token)(?:_id)?\b", source))
    optional = re.findall(r"attr\(\s*(?:self\.)?tokenizer, \"(\w+_token)", source)
    named = {name: f"<{name}>" for name in sorted(asked - {*optional, *usual}) if not name.startswith("add_")}
    spelled = set(re.findall(r"<[|｜]?[\w▁]+[|｜]?>|\[IMG\w*\]|\|[A-Z]+\|(?=\")", source)) - set(vocabulary)
    last = sorted(spelled, key=lambda token: (token == "<|image|>", token))
    backend.add_special_tokens([*vocabulary[:3], "<turn>", *named.values(), *last])
    return transformers.TokenizersBackend(tokenizer_object=backend, **usual, extra_special_tokens=named)


def _special_ids(processor):
    """By the stems of a config's fields, such as `image` for `image_token_id`."""
    tokenizer = processor.tokenizer
    tokens = {"vision_start": "<|vision_start|>", "vision_end": "<|vision_end|>"}
    tokens |= {"image_start": "<|begin_of_image|>", "image_end": "<|end_of_image|>"}
    tokens |= {
        name.removesuffix("_token"): str(each) for name, each in vars(processor).items() if name.endswith("_token")
    }
    if "Gemma3" in type(processor).__name__:
        tokens["image"] = tokenizer.image_token
    if patch := getattr(processor, "img_patch_token", None):
        tokens["image"] = patch
    return {stem: tokenizer.get_vocab().get(token) for stem, token in tokens.items()}


def _shrunk(stored, ids):
    small = {}
    stored = {name: value for name, value in stored.items() if name != "dtype"}
    for name, value in stored.items():
        stem = re.fullmatch(r"(\w+)_token_(?:id|index)", str(name))
        if isinstance(value, dict):
            small[name] = _shrunk(value, ids)
        elif name in _BY_LAYER and value:
            small[name] = [value[0], next((each for each in value if each != value[0]), value[0])]
        elif stem and name not in _SMALL:
            small[name] = ids.get(stem[1]) or (value and _VOCAB_SIZE - 1 - len(small) % 32)
        else:
            small[name] = _SMALL.get(name, value) if isinstance(value, type(_SMALL.get(name))) else value
    return small


QUESTION = "What is this?"
PICTURES = [noise(100, 60, seed=1), noise(64, 90, seed=2)]


def asking(*parts):
    content = [{"type": "text", "text": p} if isinstance(p, str) else {"type": "image", "image": p} for p in parts]
    return [{"role": "user", "content": content}]


def reference_reply(path, processor, messages, num_tokens=5, adapter=None):
    """The prompt's ids, and transformers' greedy ids with the logprobs at each."""
    model = transformers.AutoModelForImageTextToText.from_pretrained(path, dtype=torch.float32)
    if processor.chat_template:
        options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
        inputs = processor.apply_chat_template(messages, **options).to(torch.float32)
    else:
        parts = messages[0]["content"]
        text, images = ([part[kind] for part in parts if part["type"] == kind] for kind in ("text", "image"))
        is_bare = model.config.model_type in ONLY_WITH_IMAGES
        text = ("{}" if is_bare else "User: {}\nAssistant:").format("".join(text))
        inputs = processor(text=[text], images=images if len(images) == 1 else [images], return_tensors="pt")
        inputs.pop("labels", None)
    if adapter:
        import peft

        model = peft.PeftModel.from_pretrained(model, adapter)
    options = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    model.generation_config.eos_token_id = model.generation_config.forced_eos_token_id = None
    prompt_ids = inputs["input_ids"][0].tolist()
    output = model.generate(**inputs, **options, max_new_tokens=num_tokens)
    rows = torch.cat(output.logits).log_softmax(-1).numpy()
    return prompt_ids, output.sequences[0, -num_tokens:].tolist(), rows


GREEDY = {"max_new_tokens": 5, "temperature": 0, "ignore_eos": True, "logprobs": 3}


def assert_same_reply(reply, expected, tolerance=2e-4):
    prompt_ids, token_ids, rows = expected
    assert (reply.usage.prompt_tokens, reply.token_ids) == (len(prompt_ids), token_ids)
    for ours, theirs in zip(reply.logprobs, rows, strict=True):
        np.testing.assert_allclose(list(ours.values()), theirs[list(ours)], atol=tolerance)


def check_chat(llm, path, processor, messages):
    expected = reference_reply(path, processor, messages)
    assert llm.tokenize_chat(messages) == expected[0]
    assert_same_reply(llm.chat(messages, **GREEDY), expected)
    return expected
