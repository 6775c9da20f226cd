"""The tokenizer, the templates and the generation defaults that a GGUF file holds, as llama.cpp reads them."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import llama_cpp

from openllm.backends.ggml.model import Model, read_bytes
from openllm.engine.constraints.processes import VocabularyLoader
from openllm.engine.constraints.vocabulary import Vocabulary
from openllm.weights.gguf.sampling import recommended_sampling
from openllm.weights.gguf.vocabulary import INFILL_KEYS
from openllm_core.exceptions import UnsupportedError

_TEMPLATE_KEY = "tokenizer.chat_template"
_SPECIAL = llama_cpp.LLAMA_TOKEN_ATTR_CONTROL | llama_cpp.LLAMA_TOKEN_ATTR_UNKNOWN
_ADDED = _SPECIAL | llama_cpp.LLAMA_TOKEN_ATTR_USER_DEFINED


class GgmlTokenizer:
    """The text layer's `Tokenizer`. It reads no weights."""

    def __init__(self, path: Path) -> None:
        self._path = path.absolute()
        model = self._model = Model(path, vocabulary_only=True)
        vocabulary = self._vocabulary = model.vocabulary
        if llama_cpp.llama_vocab_type(vocabulary) == llama_cpp.LLAMA_VOCAB_TYPE_NONE:
            raise UnsupportedError(f"{path} holds no tokenizer: give the model's main .gguf file.", param="model")
        self._pieces: dict[int, bytes] = {}
        self.vocab_size = model.vocab_size
        kinds = [llama_cpp.llama_vocab_get_attr(vocabulary, id_) for id_ in range(self.vocab_size)]
        self.special_ids = frozenset(id_ for id_, kind in enumerate(kinds) if kind & _SPECIAL)
        self.added_tokens = {self._text_of([id_]): id_ for id_, kind in enumerate(kinds) if kind & _ADDED}
        self.response_template = None
        declared = ((role, model.metadata.get(f"tokenizer.ggml.{key}", "")) for key, role in INFILL_KEYS.items())
        self.infill_tokens = {role: self._text_of([int(id_)]) for role, id_ in declared if id_.isdecimal()}
        named = {
            "bos_token": llama_cpp.llama_vocab_bos(vocabulary),
            "eos_token": llama_cpp.llama_vocab_eos(vocabulary),
            "pad_token": llama_cpp.llama_vocab_pad(vocabulary),
        }
        self._named_ids = {name: token_id for name, token_id in named.items() if token_id >= 0}
        self.special_tokens = {name: self._text_of([token_id]) for name, token_id in self._named_ids.items()}
        self.chat_templates = {
            key.removeprefix(_TEMPLATE_KEY).removeprefix(".") or "default": source
            for key, source in model.metadata.items()
            if f"{key}.".startswith(f"{_TEMPLATE_KEY}.")
        }
        self.drops_first_space = self._text_of(self.encode("a", add_special_tokens=False)) == " a"

    def token_id(self, token: str) -> int | None:
        token_ids = self.encode(token, add_special_tokens=False)
        return token_ids[0] if len(token_ids) == 1 else None

    def encode(self, text: str, *, add_special_tokens: bool, parse_special: bool = True) -> list[int]:
        data = text.encode()
        size = len(data) + 4  # A token for each byte, BOS, EOS and a first space. Only a normaliser can make more.
        while True:
            buffer = (llama_cpp.llama_token * size)()
            count = llama_cpp.llama_tokenize(
                self._vocabulary, data, len(data), buffer, size, add_special_tokens, parse_special
            )
            if count >= 0:
                return list(buffer[:count])
            size = -count

    def decode(self, token_ids: Sequence[int], *, skip_special_tokens: bool) -> str:
        text = self._text_of([id_ for id_ in token_ids if not (skip_special_tokens and id_ in self.special_ids)])
        return text.removeprefix(" ") if self.drops_first_space else text

    def token_bytes(self, token_id: int) -> bytes:
        if not 0 <= token_id < self.vocab_size:  # llama.cpp would abort
            return b""
        if token_id not in self._pieces:
            self._pieces[token_id] = read_bytes(
                lambda buffer, size: llama_cpp.llama_token_to_piece(self._vocabulary, token_id, buffer, size, 0, True)
            )
        return self._pieces[token_id]

    def to_json(self) -> str:
        raise UnsupportedError("A GGUF file holds no tokenizer.json: use --backend ggml.", param="response_format")

    def generation_defaults(self) -> dict[str, Any]:
        """What a checkpoint would have in its `generation_config.json`."""
        end_ids = [id_ for id_ in range(self.vocab_size) if llama_cpp.llama_vocab_is_eog(self._vocabulary, id_)]
        return (
            recommended_sampling(self._model.metadata, self._path)
            | {f"{name}_id": token_id for name, token_id in self._named_ids.items()}
            | {"eos_token_id": end_ids}
        )

    def for_grammars(self) -> VocabularyLoader:
        return partial(_grammar_vocabulary, self._path)

    def _text_of(self, token_ids: Sequence[int]) -> str:
        return b"".join(map(self.token_bytes, token_ids)).decode(errors="replace")


def _grammar_vocabulary(path: Path) -> Vocabulary:
    tokenizer = GgmlTokenizer(path)
    pieces = list(map(tokenizer.token_bytes, range(tokenizer.vocab_size)))
    lead = "\n" if tokenizer.drops_first_space else ""

    def encode(text: bytes) -> list[int]:
        """With no special token, and with no space put before it."""
        token_ids = tokenizer.encode(lead + text.decode(), add_special_tokens=False, parse_special=False)
        tails = (token_ids[start:] for start in range(3))  # The lead is a space and a newline.
        return next((tail for tail in tails if b"".join(pieces[token_id] for token_id in tail) == text), [])

    return Vocabulary(pieces, tokenizer.special_ids, encode)
