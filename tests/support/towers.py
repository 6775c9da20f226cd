"""Tiny random checkpoints that see with one of the fused towers, and what transformers makes of them."""

import atexit
import functools
import json
import shutil
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np
import tokenizers
import torch
import transformers
from PIL import Image

from openllm.models.vision.families import folder_vision
from openllm.runners.fused.encoder import finish
from openllm.runners.fused.tower import load_tower
from openllm_core.backend import ModelFiles
from openllm_core.engine_config import EngineConfig
from tests.support.families import GEMMA3, LARGE_GEMMA4, NGRAMS, QWEN3_5, QWEN4, SHARED_EXPERT, SMALL_GEMMA4
from tests.support.tiny import _randomise, tiny_config

_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}<turn>{{ message.role }}\n"
    "{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}"
    "{% if part.type == 'image' %}IMAGE{% elif part.type == 'text' %}{{ part.text }}{% endif %}"
    "{% endfor %}{% endif %}{{ eos_token }}\n{% endfor %}{% if add_generation_prompt %}<turn>assistant\n{% endif %}"
)
_VOCAB_SIZE = 320


class Seeing(NamedTuple):
    model_type: str
    text: tuple[str, dict]
    tower: dict
    outer: dict
    processor: str
    """The start of the name of transformers' processor."""
    preparation: dict
    tokens: dict
    written: str
    """What the chat template writes for an image."""


_SIGLIP = {"hidden_size": 36, "intermediate_size": 50, "num_hidden_layers": 2, "num_attention_heads": 3}
_SMOLVLM = Seeing(
    "idefics3",
    ("llama", {}),
    {**_SIGLIP, "image_size": 26, "patch_size": 4},
    {"scale_factor": 2},
    "Idefics3",
    {
        "image_processor_type": "Idefics3ImageProcessor",
        "size": {"longest_edge": 52},
        "max_image_size": {"longest_edge": 26},
    },
    {"image_token": "<image>", "fake_image_token": "<fake_token_around_image>", "global_image_token": "<global-img>"},
    "<image>",
)
_GEMMA4 = Seeing(
    "gemma4",
    ("gemma4_text", {**SMALL_GEMMA4, "vocab_size_per_layer_input": _VOCAB_SIZE}),
    {**_SIGLIP, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 12, "use_clipped_linears": True}
    | {"patch_size": 2, "pooling_kernel_size": 2, "position_embedding_size": 300},
    {},
    "Gemma4",
    {"image_processor_type": "Gemma4ImageProcessor", "patch_size": 2, "pooling_kernel_size": 2, "max_soft_tokens": 70},
    {"image_token": "<|image|>", "boi_token": "<|image>", "eoi_token": "<image|>"}
    | {"audio_token": "<|audio|>", "boa_token": "<|audio>", "eoa_token": "<audio|>", "video_token": "<|video|>"},
    "<|image|>",
)
_MROPE = {"rope_type": "default", "rope_theta": 50.0, "partial_rotary_factor": 0.5, "mrope_section": [3, 2, 1]}
_QWEN = Seeing(
    "qwen3_5",
    ("qwen3_5_text", {**QWEN3_5, "rope_parameters": _MROPE}),
    {"hidden_size": 36, "intermediate_size": 50, "depth": 2, "num_heads": 3, "patch_size": 4}
    | {"num_position_embeddings": 25, "out_hidden_size": QWEN3_5["hidden_size"]},
    {},
    "Qwen3VL",
    {"image_processor_type": "Qwen2VLImageProcessorFast", "patch_size": 4}
    | {"size": {"shortest_edge": 256, "longest_edge": 2000}},
    {"image_token": "<|image_pad|>", "video_token": "<|video_pad|>"}
    | {"vision_start_token": "<|vision_start|>", "vision_end_token": "<|vision_end|>"},
    "<|vision_start|><|image_pad|><|vision_end|>",
)
_QWEN4 = {**QWEN4, "rope_parameters": _MROPE | {"partial_rotary_factor": 0.25}}

SEEING = {
    "idefics3": _SMOLVLM,
    "smolvlm": _SMOLVLM._replace(
        model_type="smolvlm",
        processor="SmolVLM",
        preparation=_SMOLVLM.preparation | {"image_processor_type": "SmolVLMImageProcessor"},
    ),
    "gemma3": Seeing(
        "gemma3",
        ("gemma3_text", GEMMA3),
        {**_SIGLIP, "image_size": 30, "patch_size": 3, "vision_use_head": False},
        {"mm_tokens_per_image": 25},
        "Gemma3",
        {"image_processor_type": "Gemma3ImageProcessor", "size": {"height": 30, "width": 30}},
        {"image_token": "<image_soft_token>", "boi_token": "<start_of_image>", "eoi_token": "<end_of_image>"},
        "<start_of_image>",
    ),
    "gemma4": _GEMMA4,
    "gemma4, large": _GEMMA4._replace(
        text=(
            "gemma4_text",
            LARGE_GEMMA4 | {"hidden_size_per_layer_input": 0, "use_bidirectional_attention": "vision"},
        ),
        tower=_GEMMA4.tower | {"use_clipped_linears": False, "standardize": True, "num_key_value_heads": 4},
    ),
    "gemma4_unified": _GEMMA4._replace(
        model_type="gemma4_unified",
        text=("gemma4_unified_text", LARGE_GEMMA4),
        tower={"patch_size": 2, "pooling_kernel_size": 2, "mm_embed_dim": 36, "output_proj_dims": 36},
        preparation=_GEMMA4.preparation | {"image_processor_type": "Gemma4UnifiedImageProcessor"},
    ),
    "qwen3_5": _QWEN,
    "qwen3_5_moe": _QWEN._replace(model_type="qwen3_5_moe", text=("qwen3_5_moe_text", _QWEN.text[1] | SHARED_EXPERT)),
    "qwen4": _QWEN._replace(model_type="qwen4", text=("qwen4_text", _QWEN4)),
    "qwen4_moe": _QWEN._replace(model_type="qwen4_moe", text=("qwen4_moe_text", _QWEN4 | SHARED_EXPERT | NGRAMS)),
}
"""The Gemmas' windows are shorter than their images. Of the two Gemma 4, only the large attends both ways."""


def seeing_checkpoint(path, name, **preparation):
    """Save the model, its tokenizer of bytes, its chat template and its processor. Keywords go to the last."""
    seeing = SEEING[name]
    tokenizer = _tokenizer(seeing)
    tokenizer.save_pretrained(path)
    save_processor(path, name, **preparation)
    ids = {f"{role}_id": tokenizer.convert_tokens_to_ids(token) for role, token in seeing.tokens.items()}
    text = tiny_config(seeing.text[0], **seeing.text[1], vocab_size=_VOCAB_SIZE, max_position_embeddings=2048)
    config_class = transformers.CONFIG_MAPPING[seeing.model_type]
    config = config_class(text_config=text, vision_config=dict(seeing.tower), **seeing.outer, **ids)
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(config)
    _randomise(model)
    _randomise_tower(model)
    model.save_pretrained(path)
    return path


@functools.cache
def seeing_folder(name):
    """One that all tests share, and that none may change."""
    path = Path(tempfile.mkdtemp(prefix="openllm-seeing-"))
    atexit.register(shutil.rmtree, path, ignore_errors=True)
    return seeing_checkpoint(path, name)


def save_processor(path, name, **preparation):
    seeing = SEEING[name]
    whole = {"processor_class": f"{seeing.processor}Processor"}
    (path / "preprocessor_config.json").write_text(json.dumps(seeing.preparation | whole | preparation))
    lengths = {"Idefics3": {"image_seq_len": 9}, "SmolVLM": {"image_seq_len": 9}, "Gemma3": {"image_seq_length": 25}}
    (path / "processor_config.json").write_text(json.dumps(whole | lengths.get(seeing.processor, {})))


def _tokenizer(seeing):
    vocabulary = ["<pad>", "<bos>", "<eos>", *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({token: at for at, token in enumerate(vocabulary)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    places = [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
    others = [*places, "<end_of_utterance>"] if "fake_image_token" in seeing.tokens else []
    backend.add_special_tokens([*vocabulary[:3], "<turn>", *seeing.tokens.values(), *others])
    return transformers.TokenizersBackend(
        tokenizer_object=backend,
        **{f"{role}_token": f"<{role}>" for role in ("pad", "bos", "eos")},
        extra_special_tokens=dict(seeing.tokens),
        chat_template=_TEMPLATE.replace("IMAGE", seeing.written),
    )


@torch.no_grad()
def _randomise_tower(model):
    for weight in model.parameters():
        if weight.ndim > 3:  # A convolution's weights are drawn as if only their last axis were its input.
            weight.normal_(std=weight[0].numel() ** -0.5)
    for name, buffer in model.named_buffers():
        if name.endswith(("put_min", "put_max")):
            buffer.uniform_(0.8, 2).mul_(-1 if name.endswith("min") else 1)
        elif name.endswith(("std_bias", "std_scale")):
            buffer.uniform_(0.5, 2)


def noise(width, height, seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8))


def reference_processor(path):
    """The checkpoint's own, with Pillow. It is made without its parts for sound and video, which need more packages."""
    whole, fields = (json.loads((path / f"{name}_config.json").read_text()) for name in ("processor", "preprocessor"))
    kind = fields["image_processor_type"].removesuffix("Fast").replace("Unified", "")
    images = getattr(transformers, f"{kind}Pil").from_dict(fields)
    name = whole.pop("processor_class")
    base = getattr(transformers, name)
    parts = dict.fromkeys(base.get_attributes())
    parts |= {"image_processor": images, "tokenizer": transformers.AutoTokenizer.from_pretrained(path)}
    with (
        mock.patch.object(base, "check_argument_for_proper_class"),
        mock.patch.object(sys.modules[base.__module__], "num2words", True, create=True),
    ):
        return base(**parts, **whole, chat_template=parts["tokenizer"].chat_template)


def reference_inputs(path, text, pictures, **options):
    """The keywords of transformers' model for a prompt that has a placeholder for each picture."""
    processor = reference_processor(path)
    inputs = dict(processor(text=[text], images=[pictures], return_tensors="pt", add_special_tokens=False, **options))
    if "Unified" in (path / "preprocessor_config.json").read_text():
        inputs |= _unified(inputs, processor.image_processor)
    return inputs


def _unified(inputs, processor):
    """Its own processor needs torchvision. That is Gemma 4's, with each token's patches joined to one."""
    size, count = processor.patch_size, processor.pooling_kernel_size
    pixels = torch.zeros(len(inputs["pixel_values"]), processor.max_soft_tokens, count, size, count, size, 3)
    positions = torch.full((*pixels.shape[:2], 2), -1)
    for image, (patches, places) in enumerate(zip(inputs["pixel_values"], inputs["image_position_ids"], strict=True)):
        x, y = places[places[:, 0] >= 0].T
        tokens = y // count * (x.max() // count + 1) + x // count
        pixels[image, tokens, y % count, :, x % count] = patches[: len(x)].reshape(-1, size, size, 3)
        positions[image, tokens] = torch.stack([x, y], 1) // count
    return {"pixel_values": pixels.flatten(2), "image_position_ids": positions}


def reference_model(path):
    options = {"dtype": torch.float32, "experts_implementation": "eager"}
    return transformers.AutoModelForImageTextToText.from_pretrained(path, **options).eval()


@torch.no_grad()
def reference_rows(path, pictures):
    """For each picture, what transformers puts in the place of its tokens."""
    model, placeholder = reference_model(path), folder_vision(path).processor.placeholder
    for picture in pictures:
        inputs = reference_inputs(path, placeholder, [picture])
        of_image = {name: array for name, array in inputs.items() if name.startswith(("pixel", "image"))}
        yield model.get_image_features(**of_image, return_dict=True).pooler_output[0].numpy()


def open_tower(path, cache_dir, **engine):
    return load_tower(folder_vision(path), ModelFiles(path, cache_dir), EngineConfig(**{"threads": 1} | engine))


def tower_rows(tower, picture):
    return finish(tower.encode(tower.vision.processor.prepare(picture).inputs))
