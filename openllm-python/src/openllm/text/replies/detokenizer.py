"""Token ids to text, one token at a time."""

import codecs

from openllm.text.tokenizers.tokenizer import Tokenizer

_Utf8Decoder = codecs.getincrementaldecoder("utf-8")


class Detokenizer:
    """Gives whole characters only: the bytes of one that is split over tokens wait for the rest."""

    def __init__(self, tokenizer: Tokenizer, *, hidden_ids: frozenset[int], begins_text: bool) -> None:
        """`begins_text` is false when the tokens continue a prompt, so that their first space is a real one."""
        self._token_bytes = tokenizer.token_bytes
        self._hidden_ids = hidden_ids
        self._drop_space = begins_text and tokenizer.drops_first_space
        self._decoder = _Utf8Decoder("replace")

    def feed(self, token_id: int) -> str:
        if token_id in self._hidden_ids:
            return ""
        piece = self._token_bytes(token_id)
        if self._drop_space and piece:
            self._drop_space = False
            piece = piece.removeprefix(b" ")
        return self._decoder.decode(piece)

    def flush(self) -> str:
        """U+FFFD if the last character was cut short."""
        return self._decoder.decode(b"", final=True)
