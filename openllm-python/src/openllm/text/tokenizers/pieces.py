"""The bytes that each token of a Hugging Face tokenizer stands for."""

import re
from collections.abc import Callable

from openllm.text.tokenizers.tokenizer import Tokenizer

BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_END_OF_WORD = "</w>"

# Byte-level vocabularies spell a printable byte as itself, and the others as the characters from U+0100 on.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
BYTE_OF_LETTER = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + rank): byte for rank, byte in enumerate(sorted(set(range(256)).difference(_PRINTABLE)))
}


class Pieces(dict[int, bytes]):
    """Token id to bytes, learnt on first use by decoding the token after a word, so that it keeps its space."""

    def __init__(self, tokenizer: Tokenizer, spell: Callable[[int], str | bytes | None]) -> None:
        super().__init__()
        self._tokenizer = tokenizer
        self._spell = spell
        self._word = tokenizer.encode("a", add_special_tokens=False)
        self._word_length = len(tokenizer.decode(self._word, skip_special_tokens=False))
        self._marks_word_ends = any(str(spell(token_id)).endswith(_END_OF_WORD) for token_id in self._word)
        self.drops_first_space = b"".join(self[token_id] for token_id in self._word) == b" a" and self._word_length == 1

    def __missing__(self, token_id: int) -> bytes:
        self[token_id] = piece = self._learn(token_id)
        return piece

    def _learn(self, token_id: int) -> bytes:
        spelling = self._spell(token_id) or b""
        if isinstance(spelling, bytes):
            return spelling
        if self._marks_word_ends:
            return spelling.replace(_END_OF_WORD, " ").encode()
        text = self._tokenizer.decode([*self._word, token_id], skip_special_tokens=False)[self._word_length :]
        if "\ufffd" in text:  # Part of a character: only the spelling tells which bytes.
            if byte := BYTE_TOKEN.fullmatch(spelling):
                return bytes.fromhex(byte[1])
            if all(letter in BYTE_OF_LETTER for letter in spelling):
                return bytes(BYTE_OF_LETTER[letter] for letter in spelling)
        return text.encode()
