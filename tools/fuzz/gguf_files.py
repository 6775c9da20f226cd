"""Spoils a tiny GGUF file's keys, tensors or bytes, then encodes a text and runs one step of it on the fused runner."""

import logging
import random
import shutil
import struct
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np
from numpy.typing import NDArray

from openllm.runners.fused import load_fused
from openllm.text.tokenizers.gguf import GgufTokenizer
from openllm.text.tokenizers.pieces import BYTE_OF_LETTER
from openllm_core.backend import ModelFiles
from openllm_core.engine_config import EngineConfig
from openllm_core.exceptions import ModelLoadError, UnsupportedError
from tools.fuzz._one_step import run_one_step

_KIND_NAMES = ("u1", "i1", "u2", "i2", "u4", "i4", "f4", "b1", "string", "array", "u8", "i8", "f8")
_KINDS = {name: code for code, name in enumerate(_KIND_NAMES)}
_SCALARS = {bool: "b1", int: "i8", float: "f8"}
_ALIGNMENT = 32
_TEXT = "<s>a ab\n é\0 😀</s>"
_VALUES: list[Any] = [
    *(True, False, -1, 0, 1, 2, 3, 5, 32, 63, 4096, 10**6, 2**31, 2**40, 2**63 - 1),
    *(0.5, -1.0, 1e-320, 1e38, 1e308, float("nan"), float("inf")),
    *("", "a\nb", "llama", "gpt2", "gemma4", "yarn", "qwen35", "adapter", b"\xff"),
    *(np.array(items) for items in ([], [0, 0], [1, 2], [2**62] * 2, [-1] * 400, [0.5] * 2, [True, False])),
    *([], [""], ["a", "a"], ["a b c", "\0 \0"], [b"\xff"], ["a" * 5000] * 2),
]
_OWN_KEYS = (
    *("expert_count", "nextn_predict_layers", "rope.dimension_count", "rope.freq_base", "rope.scaling.type"),
    *("rope.scaling.factor", "rope.scaling.original_context_length", "attention.key_length"),
    *("attention.sliding_window", "attention.sliding_window_pattern"),
)
_OTHER_KEYS = (
    *("general.alignment", "general.type", "general.name", "general.sampling.temp", "tokenizer.chat_template"),
    *("split.count", "split.no", "split.tensors.count", "tokenizer.ggml.pre", "tokenizer.ggml.suppress_tokens"),
    *(f"tokenizer.ggml.{name}_token_id" for name in ("bos", "eos", "unknown", "eot")),
)


class Stored(NamedTuple):
    shape: tuple[int, ...]
    type_id: int
    data: bytes


class Contents(NamedTuple):
    """Of a file, which need not make sense. A list holds strings, and an array numbers."""

    metadata: dict[str, Any]
    tensors: dict[str, Stored]

    def encode(self) -> bytes:
        header = b"GGUF" + struct.pack("<IQQ", 3, len(self.tensors), len(self.metadata))
        header += b"".join(_string(key) + _value(value) for key, value in self.metadata.items())
        body = b""
        for name, (shape, type_id, data) in self.tensors.items():
            body += bytes(-len(body) % _ALIGNMENT)
            header += _string(name) + struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape[::-1], type_id, len(body))
            body += data
        return header + bytes(-len(header) % _ALIGNMENT) + body

    def write(self, file: Path) -> Path:
        file.write_bytes(self.encode())
        return file


def _string(text: str | bytes) -> bytes:
    data = text.encode() if isinstance(text, str) else text
    return struct.pack("<Q", len(data)) + data


def _value(value: Any) -> bytes:
    if isinstance(value, str | bytes):
        return struct.pack("<I", _KINDS["string"]) + _string(value)
    if isinstance(value, list):
        return struct.pack("<IIQ", _KINDS["array"], _KINDS["string"], len(value)) + b"".join(map(_string, value))
    numbers = np.asarray(value, _SCALARS.get(type(value)))
    kind = _KINDS[numbers.dtype.str[1:]]
    lead = struct.pack("<IIQ", _KINDS["array"], kind, len(numbers)) if numbers.ndim else struct.pack("<I", kind)
    return lead + numbers.tobytes()


def stored(values: NDArray[Any], type_name: str = "F32") -> Stored:
    kind = gguf.GGMLQuantizationType[type_name]
    return Stored(values.shape, kind.value, gguf.quantize(values.astype(np.float32), kind).tobytes())


def tiny_llama(type_name: str = "Q8_0", *, num_experts: int = 0, has_merges: bool = False, seed: int = 0) -> Contents:
    """Its tokens are <unk>, <s>, </s>, the 256 bytes, and then "ab" and " ab" among a few more."""
    metadata = _vocabulary(has_merges)
    sizes = {"block_count": 2, "context_length": 256, "embedding_length": 64, "feed_forward_length": 96}
    sizes |= {"attention.head_count": 4, "attention.head_count_kv": 2}
    sizes |= {"expert_count": num_experts, "expert_used_count": 2} if num_experts else {}
    metadata |= {"general.architecture": "llama", "llama.attention.layer_norm_rms_epsilon": 1e-5}
    metadata |= {f"llama.{key}": size for key, size in sizes.items()}
    layer: dict[str, tuple[int, ...]] = {"attn_norm": (64,), "attn_q": (64, 64), "attn_k": (32, 64)}
    layer |= {"attn_v": (32, 64), "attn_output": (64, 64), "ffn_norm": (64,)}
    dense = {"ffn_gate": (96, 64), "ffn_up": (96, 64), "ffn_down": (64, 96)}
    experts = {f"{name}_exps": (num_experts, *shape) for name, shape in dense.items()}
    layer |= {"ffn_gate_inp": (num_experts, 64), **experts} if num_experts else dense
    table = (len(metadata["tokenizer.ggml.tokens"]), 64)
    shapes: dict[str, tuple[int, ...]] = {"token_embd": table, "output_norm": (64,), "output": table}
    shapes |= {f"blk.{index}.{name}": shape for index in range(2) for name, shape in layer.items()}
    rng = np.random.default_rng(seed)
    tensors = {
        f"{name}.weight": stored(rng.normal(0, 0.125, shape), type_name) if shape[1:] else stored(1 + rng.random(shape))
        for name, shape in shapes.items()
    }
    return Contents(metadata, tensors)


def _vocabulary(has_merges: bool) -> dict[str, Any]:
    kinds = gguf.TokenType
    if has_merges:
        own: dict[str, Any] = {"model": "gpt2", "pre": "qwen2", "merges": ["a b", "Ġ ab"]}
        letters, words, letter_kind = [*BYTE_OF_LETTER], ["ab", "Ġab"], kinds.NORMAL
    else:
        letters, words, letter_kind = [f"<0x{byte:02X}>" for byte in range(256)], [*"▁ab", "ab", "▁ab"], kinds.BYTE
        own = {"model": "llama", "scores": -np.arange(259 + len(words), dtype=np.float32)}
    types = [kinds.UNKNOWN, kinds.CONTROL, kinds.CONTROL, *[letter_kind] * 256, *[kinds.NORMAL] * len(words)]
    own |= {"tokens": ["<unk>", "<s>", "</s>", *letters, *words], "token_type": np.array(types, np.int32)}
    return {f"tokenizer.ggml.{key}": value for key, value in (own | {"bos_token_id": 1, "eos_token_id": 2}).items()}


def prepare(folder: Path) -> Callable[[random.Random], None]:
    warnings.simplefilter("ignore", RuntimeWarning)  # NumPy's, about the casts of spoilt numbers.
    logging.getLogger("openllm").setLevel(logging.ERROR)

    def try_one(rng: random.Random) -> None:
        shutil.rmtree(folder / "cache", ignore_errors=True)
        contents = tiny_llama(
            rng.choice(["F16", "Q8_0"]), num_experts=rng.choice([0, 3]), has_merges=rng.random() < 0.5
        )
        (file := folder / "model.gguf").write_bytes(spoilt(rng, contents))
        try:
            tokenizer = GgufTokenizer(file)
            tokenizer.decode(tokenizer.encode(_TEXT, add_special_tokens=True), skip_special_tokens=False)
            tokenizer.to_json()
            runner = load_fused(ModelFiles(file, folder / "cache"), EngineConfig(threads=1), {})
        except (ModelLoadError, UnsupportedError) as error:
            assert "\n" not in str(error), error
            return
        run_one_step(runner, rng)

    return try_one


def spoilt(rng: random.Random, contents: Contents) -> bytes:
    spoils = rng.choices(["key", "token", "tensor", "bytes"], [6, 2, 3, 3], k=rng.randint(1, 2))
    if "token" in spoils:
        texts = contents.metadata.get(rng.choice(["tokenizer.ggml.tokens", "tokenizer.ggml.merges"]), [""])
        texts[rng.randrange(len(texts))] = rng.choice(["", " ", "\0", "▁", "a", "é é", "<0x0>", "a" * 5000, b"\xff"])
    for _ in range(spoils.count("key")):
        _spoil_key(rng, contents.metadata)
    if "tensor" in spoils:
        _spoil_tensor(rng, contents.tensors)
    data = bytearray(contents.encode())
    if "bytes" in spoils:
        at = rng.randrange(len(data) - sum(len(tensor.data) for tensor in contents.tensors.values()))
        data[at : rng.choice([at + 1, at + 1, at + 8, None])] = rng.choice([rng.randbytes(1), b"\xff" * 8, bytes(8)])
    return bytes(data)


def _spoil_key(rng: random.Random, metadata: dict[str, Any]) -> None:
    others = [*_OTHER_KEYS, *(f"{metadata.get('general.architecture')}.{key}" for key in _OWN_KEYS)]
    key = rng.choice([*metadata] if rng.random() < 0.6 else others)
    alike = [value for value in _VALUES if type(value) is type(metadata.get(key))]
    if rng.random() < 0.1:
        metadata.pop(key, None)
    else:
        metadata[key] = rng.choice(alike if alike and rng.random() < 0.7 else _VALUES)


def _spoil_tensor(rng: random.Random, tensors: dict[str, Stored]) -> None:
    tensor = tensors.pop(name := rng.choice([*tensors]))
    match rng.randrange(5):
        case 0:
            tensors[name] = tensor._replace(type_id=rng.randrange(45))
        case 1:
            sizes = [0, 1, 32, 2**40, 2**63, *tensor.shape, *tensor.shape]
            tensors[name] = tensor._replace(shape=tuple(rng.choices(sizes, k=rng.choice([0, 1, 2, 2, 2, 3, 5]))))
        case 2:
            tensors[name] = tensor._replace(data=rng.randbytes(len(tensor.data)))
        case 3:
            other = rng.choice([name.replace("weight", "bias"), "rope_freqs.weight", "blk.0.attn_qkv.weight", "\n"])
            tensors |= {name: tensor, other: tensor}
