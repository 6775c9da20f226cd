"""What a GGUF file says of its tokenizer, and what llama.cpp takes for granted where the file says nothing."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from openllm.weights.gguf.file import GgufFile
from openllm.weights.gguf.header import Strings, quoted
from openllm.weights.gguf.ollamas_gemma import CHAT_TEMPLATE, is_ollamas_gemma3
from openllm.weights.gguf.pre_tokenizers import GEMMA4, LLAMA3, PRE_TOKENIZERS, PreTokenizer
from openllm_core.exceptions import UnsupportedError

NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)
"""The types of token."""

INFILL_KEYS = {
    **{f"{role}_token_id": role for role in ("prefix", "suffix", "middle")},
    "fim_pre_token_id": "prefix",
    "fim_suf_token_id": "suffix",
    "fim_mid_token_id": "middle",
    "fim_rep_token_id": "repository",
    "fim_sep_token_id": "separator",
}
"""Under `tokenizer.ggml`, each with its token's role in fill-in-the-middle. The older spellings come first."""

_TEMPLATE = "tokenizer.chat_template"
_NAMES = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
_SENTENCEPIECE_IDS = {"unk_token": 0, "bos_token": 1, "eos_token": 2}
_ENDS = (
    *("<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|eot|>", "<|end|>", "<EOT>"),
    *("<end_of_turn>", "<turn|>", "<|tool_response>", "<|return|>", "<|call|>", "<end_of_utterance>"),
    *("<｜end▁of▁sentence｜>", "<|fim_pad|>", "<fim_pad>", "<|repo_name|>", "<reponame>", "<|file_sep|>"),
)
"""A file names only one or two of its end tokens. These end a reply whatever their type, which old files have wrong."""
_ENDS_IF_CONTROL = ("</s>", "<eos>")
"""In Gemma's vocabulary and in Qwen's, the first is an HTML tag."""
_UNKNOWN_STEPS = ("remove_extra_whitespaces", "normalizer.nfc", "normalizer.lowercase", "normalizer.strip_accents")


class Tokens(NamedTuple):
    texts: Sequence[str]
    types: Sequence[int]
    ids: Mapping[str, int]
    end_ids: Sequence[int]


class GgufVocabulary:
    """Making one is quick, and tells whether we know its kind. The tokens are decoded when they are asked for."""

    def __init__(self, file: GgufFile) -> None:
        self._file = file
        self._model = file.get("tokenizer.ggml.model", str)
        self._texts = file.get("tokenizer.ggml.tokens", Strings) or ()
        if not self._texts:
            raise UnsupportedError("it holds no tokenizer")
        self.size = len(self._texts)
        given = {name: self._id(f"{word}_token_id") for name, word in _NAMES.items()}
        named = (_SENTENCEPIECE_IDS if self._model == "llama" else {}) | {
            k: v for k, v in given.items() if v is not None
        }
        self.named_ids = {name: token_id for name, token_id in named.items() if token_id < self.size}
        self.pre_tokenizer = self._find_pre_tokenizer()
        """None for SentencePiece, which merges by scores and splits nothing."""
        self.adds_space = self.pre_tokenizer is None and self._switch("add_space_prefix", not is_ollamas_gemma3(file))
        self._check_steps()
        # The first files of Gemma 4 say that it takes no BOS, and it writes nonsense without one.
        adds_bos = self._switch("add_bos_token", self.pre_tokenizer is None or self.pre_tokenizer.adds_bos)
        self.first_ids = self._ids_of("bos_token") if adds_bos or self.pre_tokenizer is GEMMA4 else []
        self.last_ids = self._ids_of("eos_token") if self._switch("add_eos_token", False) else []
        self.suppressed_ids = self._id_list("suppress_tokens")

    @cached_property
    def tokens(self) -> Tokens:
        texts, types = self._decoded(self._texts), self._by_token("token_type", NORMAL)
        ids = dict(zip(texts, range(self.size), strict=True))
        if len(ids) < self.size - max(0, texts.count("") - 1):
            raise self._file.damaged("its vocabulary has a token twice")
        ends = {ids[text] for text in _ENDS if text in ids}
        if "<|return|>" in ids and "<|call|>" in ids:  # In Harmony this ends a message, of which a reply has several.
            ends.discard(ids.get("<|end|>", -1))
        for token_id in ends:
            types[token_id] = CONTROL
        ends |= {ids[text] for text in _ENDS_IF_CONTROL if text in ids and types[ids[text]] == CONTROL}
        named = (self._id(f"{name}_token_id") for name in ("eot", "eom", "fim_pad", "fim_rep", "fim_sep"))
        ends |= {*self._ids_of("eos_token"), *self._id_list("eos_token_ids"), *(i for i in named if i is not None)}
        return Tokens(texts, list(map(int, types)), ids, sorted(ends))

    def scores(self) -> list[float]:
        return self._by_token("scores", 0.0)

    def merges(self) -> list[str]:
        """Each is two tokens with a space between them."""
        if (merges := self._file.get("tokenizer.ggml.merges", Strings)) is None:
            raise self._file.damaged("its tokenizer has no merges")
        return self._decoded(merges)

    def chat_templates(self) -> dict[str, str]:
        keys = [key for key in self._file.metadata if f"{key}.".startswith(f"{_TEMPLATE}.")]
        sources = {key[len(_TEMPLATE) + 1 :] or "default": self._file.get(key, str) for key in keys}
        given = {name: source.removeprefix("\ufeff") for name, source in sources.items() if source}
        return given or ({"default": CHAT_TEMPLATE} if is_ollamas_gemma3(self._file) else {})

    def infill_ids(self) -> dict[str, int]:
        return {role: id_ for key, role in INFILL_KEYS.items() if (id_ := self._id(key)) is not None}

    def strips_after(self, token: str) -> bool:
        """Whether an added token takes the whitespace after it. The format has no key for that, so the name tells."""
        name = (self._file.get("general.name", str) or "").lower()
        return ("phi-3" in name or "phi3" in name) and token not in ("<unk>", "<s>", "<|endoftext|>")

    def _find_pre_tokenizer(self) -> PreTokenizer | None:
        name = self._file.get("tokenizer.ggml.pre", str) or "default"
        if self._model == "gemma4" or (self._model, name) == ("llama", "gemma4"):  # Ollama writes the second.
            return GEMMA4
        if self._model == "llama":
            return None
        if self._model != "gpt2":
            raise UnsupportedError(f"its tokenizer is of the kind {quoted(self._model or '')}")
        if name not in PRE_TOKENIZERS:
            raise UnsupportedError(f"its tokenizer splits text in the manner {quoted(name)}")
        # Llama 3 was converted before the format had this key, and Ollama still hands out such files.
        return LLAMA3 if name == "default" and "<|eot_id|>" in self.tokens.ids else PRE_TOKENIZERS[name]

    def _check_steps(self) -> None:
        if step := next((step for step in _UNKNOWN_STEPS if self._switch(step, False)), None):
            raise UnsupportedError(f"its tokenizer has the step {step}")
        scheme = self._file.get("tokenizer.ggml.metaspace.prepend_scheme", str)
        if scheme and scheme != ("always" if self.adds_space else "never"):
            raise UnsupportedError(f"its tokenizer has the prepend_scheme {quoted(scheme)}")

    def _decoded(self, strings: Strings | tuple[()]) -> list[str]:
        try:
            return list(strings)
        except UnicodeDecodeError:
            raise self._file.damaged("it has tokens that are not UTF-8") from None

    def _by_token(self, name: str, otherwise: float) -> list[float]:
        values = self._file.array(f"tokenizer.ggml.{name}", of_floats=isinstance(otherwise, float))
        if values is None:
            return [otherwise] * self.size
        if len(values) < self.size or not np.isfinite(values).all():
            raise self._file.damaged(f"its tokenizer.ggml.{name} lacks a number for some token")
        return list(values[: self.size].tolist())

    def _switch(self, name: str, otherwise: bool) -> bool:
        value = self._file.get(f"tokenizer.ggml.{name}", bool)
        return otherwise if value is None else value

    def _id(self, name: str) -> int | None:
        """Converters write -1, as an unsigned number, for none."""
        token_id = self._file.get(f"tokenizer.ggml.{name}", int)
        return token_id if token_id is not None and 0 <= token_id < self.size else None

    def _id_list(self, name: str) -> list[int]:
        ids = self._file.array(f"tokenizer.ggml.{name}")
        return [] if ids is None else np.unique(ids[(ids >= 0) & (ids < self.size)]).astype(int).tolist()

    def _ids_of(self, name: str) -> list[int]:
        return [self.named_ids[name]] if name in self.named_ids else []
