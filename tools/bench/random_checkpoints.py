"""Random checkpoints with the true widths of large models and a few of their layers, to measure speed on."""

import json
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from ml_dtypes import bfloat16
from numpy.typing import NDArray
from tokenizers import Tokenizer, decoders, models, normalizers, processors

from openllm import store
from openllm.models.blocks import FULL, LINEAR, SLIDING
from openllm.models.description import EMBEDDING, HEAD, Vector
from openllm.models.reading import read_architecture
from tools.bench.options import HYBRID, SMALL_MODEL
from tools.race import Json

Shape = tuple[int, ...]

CONFIGS: dict[str, Json] = {
    "random-gemma-4-E2B": {
        "architectures": ["Gemma4ForCausalLM"],
        "model_type": "gemma4_text",
        "vocab_size": 262144,
        "vocab_size_per_layer_input": 262144,
        "hidden_size": 1536,
        "hidden_size_per_layer_input": 256,
        "intermediate_size": 6144,
        "use_double_wide_mlp": True,
        # Of the real model's 35 layers 20 are shared, which is the same part.
        "num_hidden_layers": 7,
        "num_kv_shared_layers": 4,
        "layer_types": [SLIDING, SLIDING, FULL, SLIDING, SLIDING, SLIDING, FULL],
        "num_attention_heads": 8,
        "num_key_value_heads": 1,
        "head_dim": 256,
        "global_head_dim": 512,
        "sliding_window": 512,
        "rope_parameters": {
            SLIDING: {"rope_type": "default", "rope_theta": 1e4},
            FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
        },
        "rms_norm_eps": 1e-6,
        "final_logit_softcapping": 30.0,
        "tie_word_embeddings": True,
    },
    "random-gpt-oss-20b": {
        "architectures": ["GptOssForCausalLM"],
        "model_type": "gpt_oss",
        "vocab_size": 201088,
        "hidden_size": 2880,
        "intermediate_size": 2880,
        "num_local_experts": 32,
        "num_experts_per_tok": 4,
        "num_hidden_layers": 4,
        "layer_types": [SLIDING, FULL] * 2,
        "num_attention_heads": 64,
        "num_key_value_heads": 8,
        "head_dim": 64,
        "sliding_window": 128,
        "rope_theta": 150000,
        "rope_scaling": {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 4096},
        "rms_norm_eps": 1e-5,
        "tie_word_embeddings": False,
        "quantization_config": {"quant_method": "mxfp4"},
    },
    HYBRID: {
        "architectures": ["Qwen3_5ForCausalLM"],
        "model_type": "qwen3_5_text",
        "vocab_size": 49152,
        "hidden_size": 1024,
        "intermediate_size": 3584,
        "num_hidden_layers": 24,
        "layer_types": [LINEAR, LINEAR, LINEAR, FULL] * 6,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "head_dim": 256,
        "linear_conv_kernel_dim": 4,
        **dict.fromkeys(("linear_num_key_heads", "linear_num_value_heads"), 16),
        **dict.fromkeys(("linear_key_head_dim", "linear_value_head_dim"), 128),
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25}
        | {"mrope_section": [11, 11, 10], "mrope_interleaved": True},
        "rms_norm_eps": 1e-6,
        "tie_word_embeddings": True,
    },
}
_COMMON = {"max_position_embeddings": 131072, "bos_token_id": 1, "eos_token_id": 2, "dtype": "bfloat16"}
_POOL_SIZE = 2**21
"""A tensor is made of runs from a pool of random numbers, since drawing each number would take minutes."""


def write_all(folder: Path, names: Sequence[str] = ()) -> None:
    for name in names or CONFIGS:
        write(folder / name, CONFIGS[name])
        print(folder / name, flush=True)


def write(folder: Path, config: Json) -> None:
    config = _COMMON | config
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config, indent=1))
    _write_tokenizer(folder, config)
    vectors = read_architecture(config | {"quantization_config": None}).find(Vector)
    offsets = {vector.tensor: vector.offset for vector in vectors}
    _write_weights(folder / "model.safetensors", dict(_shapes(config)), offsets)


def _shapes(config: Json) -> Iterator[tuple[str, Shape]]:
    architecture = read_architecture(config | {"quantization_config": None})
    for module in [EMBEDDING] if architecture.is_tied else [EMBEDDING, HEAD]:
        yield f"{module}.weight", (architecture.vocab_size, architecture.hidden_size)
    yield from (tensor for tensor in architecture.tensor_shapes() if ".experts." not in tensor[0])
    if config["model_type"] == "gpt_oss":
        yield from ((f"{module}.bias", shape[:1]) for module, shape in architecture.linear_shapes().items())
        count, hidden, inner = config["num_local_experts"], config["hidden_size"], config["intermediate_size"]
        for layer in range(config["num_hidden_layers"]):
            for kind, width, depth in (("gate_up", 2 * inner, hidden), ("down", hidden, inner)):
                name = f"model.layers.{layer}.mlp.experts.{kind}_proj"
                yield f"{name}_blocks", (count, width, depth // 32, 16)
                yield f"{name}_scales", (count, width, depth // 32)
                yield f"{name}_bias", (count, width)


def _is_bytes(name: str) -> bool:
    return name.endswith(("_blocks", "_scales"))


def _pool(name: str, shape: Shape, is_tied: bool, offset: float, rng: np.random.Generator) -> NDArray[Any]:
    size = 2 * min(math.prod(shape), _POOL_SIZE)
    if _is_bytes(name):
        return rng.integers(*((0, 256) if name.endswith("_blocks") else (118, 121)), size, np.uint8)
    noise = rng.standard_normal(size, np.float32)
    if name.endswith("bias"):
        values = 0.02 * noise
    elif name.endswith("A_log"):  # Some heads forget at once, and others remember for long.
        values = 2 * noise - 2
    elif len(shape) == 1:  # Gemma 4 has no scale for its scores but the gain of its keys.
        values = (1 + 0.05 * noise) * (shape[0] ** -0.5 if "k_norm" in name and not offset else 1) - offset
    else:
        # A token's own embedding must outweigh what all tokens share, or they would all choose the same experts.
        values = noise * (1 if name.startswith(EMBEDDING) and not is_tied else shape[-1] ** -0.5)
    return values.astype(bfloat16)


def _write_weights(path: Path, shapes: dict[str, Shape], offsets: dict[str, float]) -> None:
    """The safetensors format by hand, since the library wants every tensor in memory at once."""
    header, end, rng = {}, 0, np.random.default_rng(0)
    for name, shape in shapes.items():
        dtype, itemsize = ("U8", 1) if _is_bytes(name) else ("BF16", 2)
        start, end = end, end + math.prod(shape) * itemsize
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for name, shape in shapes.items():
            pool = _pool(name, shape, f"{HEAD}.weight" not in shapes, offsets.get(name, 0), rng)
            for left in range(math.prod(shape), 0, -_POOL_SIZE):
                file.write(pool[rng.integers(len(pool) // 2) :][: min(left, _POOL_SIZE)].view(np.uint8).data)


def _write_tokenizer(folder: Path, config: Json) -> None:
    """SmolLM2's, which llama.cpp's converter knows, filled up to the model's vocabulary."""
    saved = json.loads((store.resolve(SMALL_MODEL).files.path / "tokenizer.json").read_text(encoding="utf-8"))
    is_gemma = config["model_type"].startswith("gemma")
    if is_gemma:
        saved = _in_gemmas_style(saved["model"])
    vocabulary = saved["model"]["vocab"]
    vocabulary |= {f"unused{token_id}": token_id for token_id in range(len(vocabulary), config["vocab_size"])}
    (folder / "tokenizer.json").write_text(json.dumps(saved))
    settings = {"tokenizer_class": "TokenizersBackend", "bos_token": "<|im_start|>", "eos_token": "<|im_end|>"}
    settings = {"tokenizer_class": "GemmaTokenizer"} if is_gemma else settings
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def _in_gemmas_style(model: Json) -> Json:
    """The ASCII words of a byte-level vocabulary, with a mark for spaces and a token for each byte."""
    special = ["<pad>", "<bos>", "<eos>", "<unk>", "<mask>"]
    words = [token.replace("Ġ", "▁") for token in model["vocab"] if token.replace("Ġ", "").isascii()]
    tokens = dict.fromkeys([*special, *(f"<0x{byte:02X}>" for byte in range(256)), "\n", *words])
    pairs = (merge.split(" ") if isinstance(merge, str) else merge for merge in model["merges"])
    merges = [(left.replace("Ġ", "▁"), right.replace("Ġ", "▁")) for left, right in pairs]
    vocabulary = {token: token_id for token_id, token in enumerate(tokens)}
    kept = [pair for pair in merges if "".join(pair) in vocabulary]
    tokenizer = Tokenizer(models.BPE(vocabulary, kept, unk_token="<unk>", byte_fallback=True))
    tokenizer.add_special_tokens(special)
    tokenizer.normalizer = normalizers.Replace(" ", "▁")
    tokenizer.post_processor = processors.TemplateProcessing("<bos> $A", "<bos> $A $B", [("<bos>", 1)])
    tokenizer.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    saved: Json = json.loads(tokenizer.to_str())
    return saved
