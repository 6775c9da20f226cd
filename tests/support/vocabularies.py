"""Tokenizer folders in the styles of models that cannot be downloaded for tests."""

import json

import tokenizers
from tokenizers import decoders, normalizers, processors

from tests.support.models import SMOLLM, checkpoint

BOS_TEMPLATE = "{{ bos_token }}{% for m in messages %}[{{ m.role }}] {{ m.content }}{{ eos_token }}{% endfor %}"

_WORDS = ["Once", "upon", "a", "time", "the", "cat", "is", "here", "user", "1"]


def sentencepiece_bpe():
    """Like Llama 2's tokenizer.json: a mark for spaces, a token for each byte, and BOS before every text."""
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "▁▁"]
    tokens += sorted(set("".join(_WORDS) + "[].,"))
    merges = [("▁", "▁")]
    for word in _WORDS:
        for length, letter in enumerate(word):
            if f"▁{word[: length + 1]}" not in tokens:
                tokens.append(f"▁{word[: length + 1]}")
                merges.append((f"▁{word[:length]}", letter))
    vocabulary = {token: token_id for token_id, token in enumerate(tokens)}
    model = tokenizers.models.BPE(vocabulary, merges, unk_token="<unk>", fuse_unk=True, byte_fallback=True)
    tokenizer = tokenizers.Tokenizer(model)
    tokenizer.add_special_tokens(tokens[:3])
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", "<s> $A <s> $B", [("<s>", 1)])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", left=1)]
    tokenizer.decoder = decoders.Sequence(steps)
    return tokenizer


def byte_level_bpe():
    return tokenizers.Tokenizer.from_file(str(checkpoint(SMOLLM) / "tokenizer.json"))


def save_tokenizer(folder, tokenizer, *, model_type=None, **settings):
    """With a `model_type`, the folder also gets the config.json by which transformers picks a class."""
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    if model_type:
        (folder / "config.json").write_text(json.dumps({"model_type": model_type}))
    return folder
