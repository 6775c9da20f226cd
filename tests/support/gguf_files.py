"""Write a Llama, Qwen2, Gemma 2, Mamba or LFM2 checkpoint as GGUF."""

import json

import gguf
import numpy as np
from safetensors.torch import load_file

_ARCHITECTURES = {
    "llama": gguf.MODEL_ARCH.LLAMA,
    "qwen2": gguf.MODEL_ARCH.QWEN2,
    "gemma2": gguf.MODEL_ARCH.GEMMA2,
    "mamba": gguf.MODEL_ARCH.MAMBA,
    "lfm2": gguf.MODEL_ARCH.LFM2,
}
_KEYS = {
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "block_count": "num_hidden_layers",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.value_length": "head_dim",
    "attention.sliding_window": "sliding_window",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "final_logit_softcapping": "final_logit_softcapping",
    "shortconv.l_cache": "conv_L_cache",
    "ssm.conv_kernel": "conv_kernel",
    "ssm.inner_size": "intermediate_size",
    "ssm.state_size": "state_size",
    "ssm.time_step_rank": "time_step_rank",
}
_MAMBA = {"max_position_embeddings": 512, "num_attention_heads": 0, "rms_norm_eps": 1e-5}

PIECES = ["▁", "a", "b", "▁a", "▁b", "ab", "▁ab"]
"""A checkpoint with no tokenizer gets a SentencePiece one: <unk>, <s>, </s>, the 256 bytes, then these."""
VOCAB_SIZE = 259 + len(PIECES)


def write_gguf(folder, file, *, dtype="float32", metadata=None):
    config = json.loads((folder / "config.json").read_bytes())
    name = config["model_type"]
    config = (_MAMBA if name == "mamba" else {}) | config
    writer = gguf.GGUFWriter(file, name)
    values = {f"{name}.{key}": config[source] for key, source in _KEYS.items() if config.get(source) is not None}
    if name != "mamba":
        del values[f"{name}.ssm.inner_size"]
    values[f"{name}.rope.freq_base"] = float(config.get("rope_parameters", config).get("rope_theta", 1e4))
    if name == "lfm2":
        values[f"{name}.attention.layer_norm_rms_epsilon"] = config["norm_eps"]
        num_heads = values.pop(f"{name}.attention.head_count_kv")
        writer.add_head_count_kv([0 if kind == "conv" else num_heads for kind in config["layer_types"]])
    for key, value in (values | (metadata or {})).items():
        add = {int: writer.add_uint32, float: writer.add_float32, str: writer.add_string, bool: writer.add_bool}
        add[type(value)](key, value)
    (_add_bpe if (folder / "tokenizer.json").exists() else _add_sentencepiece)(writer, folder)
    names = gguf.get_tensor_name_map(_ARCHITECTURES[name], config["num_hidden_layers"])
    for key, tensor in load_file(folder / "model.safetensors").items():
        weight = _rearranged(key, tensor.float().numpy(), config)
        writer.add_tensor(names.get_name(key, (".weight", ".bias")), weight.astype(dtype if weight.ndim > 1 else "f4"))
    finish(writer)
    return file


def finish(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def write_parts(contents, file):
    """In three files, as llama.cpp splits one: only the first has the model's keys."""
    return [
        contents._replace(
            metadata=({} if number else contents.metadata)
            | {"split.no": number, "split.count": 3, "split.tensors.count": len(contents.tensors)},
            tensors=dict([*contents.tensors.items()][number::3]),
        ).write(file.with_stem(f"{file.stem}-{number + 1:05}-of-00003"))
        for number in range(3)
    ]


def _rearranged(key, weight, config):
    match config["model_type"], key.removesuffix(".weight").rpartition(".")[2]:
        case "llama", "q_proj" | "k_proj":  # llama.cpp rotates neighbours, and transformers the halves of a head.
            half = config["hidden_size"] // config["num_attention_heads"] // 2
            return np.ascontiguousarray(weight.reshape(-1, 2, half, weight.shape[1]).swapaxes(1, 2)).reshape(
                weight.shape
            )
        case "gemma2", part if part.endswith("norm"):
            return weight + 1
        case "mamba", "A_log":
            return -np.exp(weight)
    return weight.squeeze()


def _add_bpe(writer, folder):
    tokenizer = json.loads((folder / "tokenizer.json").read_bytes())
    vocabulary = tokenizer["model"]["vocab"]
    special = {token["content"] for token in tokenizer["added_tokens"] if token["special"]}
    tokens = sorted(vocabulary, key=vocabulary.get)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types([gguf.TokenType.CONTROL if token in special else gguf.TokenType.NORMAL for token in tokens])
    gguf.SpecialVocab(folder, load_merges=True).add_to_gguf(writer)


def _add_sentencepiece(writer, folder):
    kinds = gguf.TokenType
    writer.add_tokenizer_model("llama")
    writer.add_token_list(["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *PIECES])
    writer.add_token_scores([0.0] * VOCAB_SIZE)
    writer.add_token_types([kinds.UNKNOWN, *[kinds.CONTROL] * 2, *[kinds.BYTE] * 256, *[kinds.NORMAL] * len(PIECES)])
    writer.add_add_bos_token(True)
