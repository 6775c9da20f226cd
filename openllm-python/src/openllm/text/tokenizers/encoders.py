"""How transformers' tokenizer classes for BERT and its kin split text, whatever `tokenizer.json` says."""

from typing import Any

import tokenizers
from tokenizers import decoders, normalizers, pre_tokenizers, processors

from openllm.text.tokenizers.files import Settings, named_tokens

USUAL_CLASSES = {
    "bert": "BertTokenizer",
    "camembert": "CamembertTokenizer",
    "mpnet": "MPNetTokenizer",
    "roberta": "RobertaTokenizer",
    "xlm-roberta": "XLMRobertaTokenizer",
}
"""By `model_type`, for a checkpoint that names none."""

BERT_DEFAULTS = {
    **{f"{name}_token": f"[{name.upper()}]" for name in ("unk", "sep", "pad", "cls", "mask")},
    "model_input_names": ["input_ids", "token_type_ids"],
}
ROBERTA_DEFAULTS = {
    **dict.fromkeys(("bos_token", "cls_token"), "<s>"),
    **dict.fromkeys(("eos_token", "sep_token"), "</s>"),
    **{f"{name}_token": f"<{name}>" for name in ("unk", "pad", "mask")},
}
MPNET_DEFAULTS = ROBERTA_DEFAULTS | {"unk_token": "[UNK]"}
CAMEMBERT_DEFAULTS = {
    **ROBERTA_DEFAULTS,
    "additional_special_tokens": [f"{token}NOTUSED" for token in ("<s>", "</s>", "<unk>")],
}


def arrange_bert(backend: tokenizers.Tokenizer, settings: Settings) -> None:
    _split_into_word_pieces(backend, settings)
    backend.post_processor = processors.BertProcessing(*_marks(backend, settings, "sep", "cls"))


def arrange_mpnet(backend: tokenizers.Tokenizer, settings: Settings) -> None:
    _split_into_word_pieces(backend, settings)
    backend.post_processor = processors.RobertaProcessing(*_marks(backend, settings, "sep", "cls"))


def arrange_roberta(backend: tokenizers.Tokenizer, settings: Settings) -> None:
    backend.normalizer = None
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=bool(settings.get("add_prefix_space")))
    backend.decoder = decoders.ByteLevel()
    backend.post_processor = processors.RobertaProcessing(*_marks(backend, settings, "sep", "cls"))


def arrange_xlm(backend: tokenizers.Tokenizer, settings: Settings) -> None:
    saved = backend.normalizer
    steps: Any = saved if isinstance(saved, normalizers.Sequence) else [saved]
    backend.normalizer = next((step for step in steps if isinstance(step, normalizers.Precompiled)), None)
    scheme = "always" if settings.get("add_prefix_space", True) else "never"
    spaces = pre_tokenizers.Metaspace(prepend_scheme=scheme)
    backend.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.WhitespaceSplit(), spaces])
    backend.decoder = decoders.Metaspace(prepend_scheme=scheme)
    backend.post_processor = processors.RobertaProcessing(*_marks(backend, settings, "eos", "bos"))


def _split_into_word_pieces(backend: tokenizers.Tokenizer, settings: Settings) -> None:
    backend.normalizer = normalizers.BertNormalizer(
        handle_chinese_chars=settings.get("tokenize_chinese_chars", True),
        strip_accents=settings.get("strip_accents"),
        lowercase=settings.get("do_lower_case", True),
    )
    backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    backend.decoder = decoders.WordPiece()
    backend.model.unk_token = named_tokens(settings)["unk_token"]


def _marks(backend: tokenizers.Tokenizer, settings: Settings, end: str, start: str) -> tuple[Any, Any]:
    """The tokens of these two roles, each with its id."""
    closing, opening = (named_tokens(settings)[f"{role}_token"] for role in (end, start))
    return (closing, backend.token_to_id(closing)), (opening, backend.token_to_id(opening))
