"""A checkpoint's tokenizer without transformers, whose import alone takes seconds.

transformers takes only the vocabulary from `tokenizer.json` when it has a class for the tokenizer, and lets the class
say how text is split. To give the same ids we do the same, for the classes that the fused runner's models use.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import tokenizers
from tokenizers import decoders, normalizers, pre_tokenizers

from openllm.text.tokenizers import encoders
from openllm.text.tokenizers.files import Settings, find_templates, named_tokens, read_settings
from openllm.text.tokenizers.pieces import Pieces
from openllm_core.exceptions import ModelLoadError
from openllm_core.json_files import read_json, read_text

_QWEN_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_QWEN3_5_WORDS = _QWEN_WORDS.replace(r"\p{L}+", r"[\p{L}\p{M}]+").replace(r"[^\s\p{L}", r"[^\s\p{L}\p{M}")
"""Combining marks are part of a word."""
_END_OF_TEXT = "<|endoftext|>"
_AS_DECLARED = "the class that the checkpoint names"
_CLASS_BY_MODEL_TYPE = {
    **dict.fromkeys(("llama", "qwen3", "qwen3_moe", "smollm3", "gpt_oss"), _AS_DECLARED),
    **dict.fromkeys(("gemma2", "gemma3", "gemma3_text", "gemma4", "gemma4_text"), _AS_DECLARED),
    **dict.fromkeys(("gemma4_unified", "gemma4_unified_text"), _AS_DECLARED),
    **dict.fromkeys(("mistral", "mistral3", "ministral3", "mixtral"), "TokenizersBackend"),
    **dict.fromkeys(("granite", "granitemoe", "granitemoehybrid", "phi3"), "TokenizersBackend"),
    **dict.fromkeys(("lfm2", "lfm2_moe", "lfm3", "nemotron_h"), _AS_DECLARED),
    **dict.fromkeys(("qwen3_5_text", "qwen4", "qwen4_text", "qwen4_moe", "qwen4_moe_text"), _AS_DECLARED),
    **dict.fromkeys(("qwen3_5", "qwen3_5_moe", "qwen3_5_moe_text"), "Qwen3_5Tokenizer"),
    "qwen2": "Qwen2Tokenizer",
    "idefics3": _AS_DECLARED,
    **dict.fromkeys(("modernbert", "smolvlm"), "TokenizersBackend"),
    **dict.fromkeys(encoders.USUAL_CLASSES, _AS_DECLARED),
}
"""What `AutoTokenizer` picks. A type that is not listed is left to transformers, which only costs its import."""


class LightTokenizer:
    def __init__(
        self,
        backend: tokenizers.Tokenizer,
        special_tokens: Mapping[str, str],
        chat_templates: Mapping[str, str],
        response_template: Settings | None = None,
    ) -> None:
        self._backend = backend
        self.vocab_size: int = backend.get_vocab_size()
        self.special_tokens = special_tokens
        self.chat_templates = chat_templates
        self.response_template = response_template
        self.infill_tokens: Mapping[str, str] = {}
        added = backend.get_added_tokens_decoder()
        self.added_tokens = {token.content: id_ for id_, token in added.items()}
        self.special_ids = frozenset(id_ for id_, token in added.items() if token.special)
        self._pieces = Pieces(self, backend.id_to_token)
        self.drops_first_space = self._pieces.drops_first_space

    def token_id(self, token: str) -> int | None:
        token_id: int | None = self._backend.token_to_id(token)
        return token_id

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        # The batch form is the one that releases the GIL and skips the offsets.
        return list(self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids)

    def decode(self, token_ids: Sequence[int], *, skip_special_tokens: bool) -> str:
        return str(self._backend.decode(list(token_ids), skip_special_tokens=skip_special_tokens))

    def token_bytes(self, token_id: int) -> bytes:
        return self._pieces[token_id]

    def to_json(self) -> str:
        return str(self._backend.to_str())


def load_light_tokenizer(folder: Path) -> LightTokenizer | None:
    """The folder's tokenizer, or None if it takes transformers to build it."""
    if not (built := build_backend(folder)):
        return None
    backend, settings = built
    return LightTokenizer(backend, named_tokens(settings), find_templates(folder), settings.get("response_template"))


def build_backend(folder: Path) -> tuple[tokenizers.Tokenizer, Settings] | None:
    """As transformers would, with the settings and their defaults. It neither truncates nor pads."""
    settings = read_settings(folder)
    if not (folder / "tokenizer.json").is_file() or "auto_map" in settings:
        return None
    backend = read_backend(folder / "tokenizer.json")
    known_class = _CLASSES.get(class_name := _class_name(read_json(folder / "config.json"), settings, backend))
    if known_class is None or not isinstance(backend.model, known_class.model):
        return None
    side = {"truncation_side": backend.truncation["direction"]} if backend.truncation else {}
    settings = {**known_class.defaults, **side, **settings, "tokenizer_class": class_name}
    backend.no_truncation()
    backend.no_padding()
    try:
        known_class.arrange(backend, settings)
        backend.encode_special_tokens = settings.get("split_special_tokens", False)
        _add_tokens(backend, settings)
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        message = f"The tokens in {folder / 'tokenizer_config.json'} are not as transformers saves them: {error!r}."
        raise ModelLoadError(message) from error
    return backend, settings


def read_backend(file: Path) -> tokenizers.Tokenizer:
    text = read_text(file)
    try:
        return tokenizers.Tokenizer.from_str(text)
    except Exception as error:  # The library raises nothing narrower.
        raise ModelLoadError(f"{file} is not a tokenizer ({error}): download it again.") from error


def _class_name(model_config: Settings, settings: Settings, backend: tokenizers.Tokenizer) -> str:
    """The class that `AutoTokenizer` picks, or an empty string where we cannot tell."""
    model_type = str(model_config.get("model_type"))
    chosen = _CLASS_BY_MODEL_TYPE.get(model_type, "")
    if chosen != _AS_DECLARED:
        return chosen
    declared = (settings.get("tokenizer_class") or model_config.get("tokenizer_class") or "").removesuffix("Fast")
    declared = declared or encoders.USUAL_CLASSES.get(model_type, "")
    is_misnamed = declared == "LlamaTokenizer" and isinstance(backend.decoder, decoders.ByteLevel)
    return "TokenizersBackend" if is_misnamed or declared == "PreTrainedTokenizer" else declared


def _add_tokens(backend: tokenizers.Tokenizer, settings: Settings) -> None:
    """Add the tokens that only the settings know."""
    listed = sorted(settings.get("added_tokens_decoder", {}).items(), key=lambda entry: int(entry[0]))
    backend.add_tokens([tokenizers.AddedToken(**token) for _, token in listed])
    known = {token.content for token in backend.get_added_tokens_decoder().values()}
    backend.add_special_tokens([token for token in special_tokens_in(settings) if token not in known])


def special_tokens_in(settings: Settings) -> list[str]:
    extra = settings.get("extra_special_tokens") or settings.get("additional_special_tokens") or []
    return [*named_tokens(settings).values(), *(map(_content, extra) if isinstance(extra, list) else [])]


def _content(token: str | Settings) -> str:
    return token if isinstance(token, str) else str(token["content"])


def _keep_as_saved(backend: tokenizers.Tokenizer, settings: Settings) -> None:
    pass


def has_own_splits(saved: tokenizers.Tokenizer) -> bool:
    """Whether a GPT-2 style tokenizer splits text further than GPT-2's does, as SmolLM's and StarCoder's at digits.

    transformers drops such splits. We keep them: the model was trained with them and writes its replies by them, so
    without them a reply that comes back in a chat's history has other ids, and misses the prefix cache.
    """
    return isinstance(saved.pre_tokenizer, pre_tokenizers.Sequence)


def _arrange_gpt2(backend: tokenizers.Tokenizer, settings: Settings) -> None:
    backend.normalizer = None
    if not has_own_splits(backend):
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=bool(settings.get("add_prefix_space")))
    backend.decoder = decoders.ByteLevel()
    backend.model.ignore_merges = False


def _arrange_qwen(pattern: str, backend: tokenizers.Tokenizer, settings: Settings) -> None:
    backend.normalizer = normalizers.NFC()
    words = pre_tokenizers.Split(tokenizers.Regex(pattern), behavior="isolated")
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=bool(settings.get("add_prefix_space")), use_regex=False)
    backend.pre_tokenizer = pre_tokenizers.Sequence([words, as_bytes])
    backend.decoder = decoders.ByteLevel()
    backend.model.ignore_merges = False


def _arrange_llama(backend: tokenizers.Tokenizer, settings: Settings) -> None:
    adds_space = settings.get("add_prefix_space") is not False
    scheme = "never" if not adds_space else "always" if settings.get("legacy") else "first"
    backend.normalizer = None
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.decoder = decoders.Sequence([*steps, decoders.Strip(" ", left=int(adds_space))])
    backend.model.byte_fallback = True


def _arrange_gemma(backend: tokenizers.Tokenizer, settings: Settings) -> None:
    backend.normalizer = normalizers.Replace(" ", "▁")
    backend.pre_tokenizer = pre_tokenizers.Split(" ", behavior="merged_with_previous")
    backend.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    backend.model.byte_fallback = True
    backend.model.ignore_merges = False


class _Class(NamedTuple):
    arrange: Callable[[tokenizers.Tokenizer, Settings], None]
    defaults: Settings
    model: type = tokenizers.models.BPE


_QWEN_TOKENS = dict.fromkeys(["eos_token", "unk_token", "pad_token"], _END_OF_TEXT)
_CLASSES = {
    "TokenizersBackend": _Class(_keep_as_saved, {}, tokenizers.models.Model),
    "BertTokenizer": _Class(encoders.arrange_bert, encoders.BERT_DEFAULTS, tokenizers.models.WordPiece),
    "MPNetTokenizer": _Class(encoders.arrange_mpnet, encoders.MPNET_DEFAULTS, tokenizers.models.WordPiece),
    "RobertaTokenizer": _Class(encoders.arrange_roberta, encoders.ROBERTA_DEFAULTS),
    "XLMRobertaTokenizer": _Class(encoders.arrange_xlm, encoders.ROBERTA_DEFAULTS, tokenizers.models.Unigram),
    "CamembertTokenizer": _Class(encoders.arrange_xlm, encoders.CAMEMBERT_DEFAULTS, tokenizers.models.Unigram),
    "GemmaTokenizer": _Class(
        _arrange_gemma, {f"{name}_token": f"<{name}>" for name in ("bos", "eos", "unk", "pad", "mask")}
    ),
    "GPT2Tokenizer": _Class(_arrange_gpt2, dict.fromkeys(["bos_token", "eos_token", "unk_token"], _END_OF_TEXT)),
    "Qwen2Tokenizer": _Class(partial(_arrange_qwen, _QWEN_WORDS), _QWEN_TOKENS),
    "Qwen3_5Tokenizer": _Class(partial(_arrange_qwen, _QWEN3_5_WORDS), _QWEN_TOKENS),
    "LlamaTokenizer": _Class(_arrange_llama, {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}),
}
