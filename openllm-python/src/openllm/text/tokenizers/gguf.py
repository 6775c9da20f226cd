"""The tokenizer that a GGUF file holds. It keeps nothing open, so the file may be overwritten afterwards."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from openllm.text.tokenizers.gguf_encoders import BpeEncoder, SentencePieceEncoder
from openllm.text.tokenizers.pieces import BYTE_OF_LETTER, BYTE_TOKEN
from openllm.weights.gguf.file import GgufFile
from openllm.weights.gguf.sampling import recommended_sampling
from openllm.weights.gguf.vocabulary import BYTE, CONTROL, NORMAL, UNKNOWN, USER_DEFINED, GgufVocabulary


class GgufTokenizer:
    def __init__(self, path: Path) -> None:
        vocabulary = GgufVocabulary(file := GgufFile(path))
        self._texts, self._types, _, end_ids = vocabulary.tokens
        self._first_ids, self._last_ids = vocabulary.first_ids, vocabulary.last_ids
        added = [id_ for id_, kind in enumerate(self._types) if kind in (UNKNOWN, CONTROL, USER_DEFINED)]
        self.vocab_size = vocabulary.size
        self.added_tokens = {self._texts[id_]: id_ for id_ in added if self._texts[id_]}
        self.special_ids = frozenset(id_ for id_ in added if self._types[id_] != USER_DEFINED)
        self.special_tokens = {name: self._texts[id_] for name, id_ in vocabulary.named_ids.items()}
        self.chat_templates = vocabulary.chat_templates()
        self.response_template = None
        self.infill_tokens = {role: self._texts[id_] for role, id_ in vocabulary.infill_ids().items()}
        self.drops_first_space = vocabulary.adds_space
        splitting = vocabulary.pre_tokenizer
        self._is_byte_level = splitting is not None and splitting.is_byte_level
        self._encoder = (
            BpeEncoder(vocabulary, self.added_tokens, splitting)
            if splitting
            else SentencePieceEncoder(vocabulary, self.added_tokens)
        )
        named_ids = {f"{name}_id": id_ for name, id_ in vocabulary.named_ids.items() if name != "unk_token"}
        self._defaults = recommended_sampling(file.metadata, path) | named_ids | {"eos_token_id": end_ids}
        if vocabulary.suppressed_ids:
            self._defaults["suppress_tokens"] = vocabulary.suppressed_ids

    def token_id(self, token: str) -> int | None:
        if token in self.added_tokens:
            return self.added_tokens[token]
        return self._texts.index(token) if token in self._texts else None

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        token_ids = self._encoder.encode(text)
        return [*self._first_ids, *token_ids, *self._last_ids] if add_special_tokens else token_ids

    def decode(self, token_ids: Sequence[int], *, skip_special_tokens: bool) -> str:
        shown = (id_ for id_ in token_ids if not (skip_special_tokens and id_ in self.special_ids))
        text = b"".join(map(self.token_bytes, shown)).decode(errors="replace")
        return text.removeprefix(" ") if self.drops_first_space else text

    def token_bytes(self, token_id: int) -> bytes:
        if not 0 <= token_id < self.vocab_size:
            return b""
        text, kind = self._texts[token_id], self._types[token_id]
        if kind == BYTE and (byte := BYTE_TOKEN.fullmatch(text)):
            return bytes.fromhex(byte[1])
        if kind not in (NORMAL, USER_DEFINED):
            return text.encode() if token_id in self.special_ids else b""
        if not self._is_byte_level:
            return text.replace("▁", " ").encode()
        if kind == NORMAL and all(letter in BYTE_OF_LETTER for letter in text):
            return bytes(BYTE_OF_LETTER[letter] for letter in text)
        return text.encode()

    def to_json(self) -> str:
        """A token that stands for no text, such as one that pads the vocabulary, is special there."""
        tokenizer = self._encoder.for_constraints()
        texts = zip(self._texts, self._types, strict=True)
        tokenizer.add_special_tokens(
            [text for text, kind in texts if text and kind not in (NORMAL, USER_DEFINED, BYTE)]
        )
        return str(tokenizer.to_str())

    def generation_defaults(self) -> dict[str, Any]:
        """What a checkpoint would have in its `generation_config.json`."""
        return dict(self._defaults)
