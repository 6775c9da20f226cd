"""A model's tokens, as llguidance needs them."""

from collections.abc import Callable, Collection, Sequence

import llguidance


class Vocabulary:
    """Special tokens are never text. A constraint that spells one gets its letters, unless it names the token."""

    def __init__(
        self, pieces: Sequence[bytes], special_ids: Collection[int], encode: Callable[[bytes], list[int]]
    ) -> None:
        """`pieces` has the bytes of each token that the model can write. `encode` need not be exact."""
        self.tokens = [piece or b"<[%d]>" % token_id for token_id, piece in enumerate(pieces)]
        self.special_token_ids = [id_ for id_, piece in enumerate(pieces) if not piece or id_ in special_ids]
        # llguidance then makes up an end token, past the last. The true ones are each request's own.
        self.bos_token_id = self.eos_token_id = None
        self.unspellable: int | None = None
        """A byte that a constraint has demanded, and no token has."""
        self._encode = encode
        self._text = {id_: piece for id_, piece in enumerate(pieces) if piece and id_ not in special_ids}
        self._ids = {piece: token_id for token_id, piece in self._text.items()}
        self._longest = max(map(len, self._ids))
        self.tokenizer = llguidance.LLTokenizer(llguidance.TokenizerWrapper(self))

    @classmethod
    def from_json(cls, tokenizer_json: str, vocab_size: int) -> "Vocabulary":
        """The model may have more tokens than its tokenizer, or fewer."""
        tokenizer = llguidance.LLTokenizer(tokenizer_json, slices=[])
        known = range(min(vocab_size, tokenizer.vocab_size))
        pieces = [tokenizer.decode_bytes([token_id]) for token_id in known] + [b""] * (vocab_size - len(known))
        return cls(pieces, set(filter(tokenizer.is_special_token, known)), tokenizer.tokenize_bytes)

    def token_id(self, text: str) -> int:
        try:
            return self.tokens.index(text.encode())
        except ValueError:
            raise ValueError(f"{text} is not a token of this model. Put it in quotes to mean the text.") from None

    def __call__(self, text: bytes) -> list[int]:
        """Spell a fixed part of an output. llguidance forces these tokens unchecked, so they must be exact.

        A tokenizer's own are not, where it finds an added token, normalises, or has tokens that the model lacks.
        """
        usual = self._encode(text)
        if all(token_id in self._text for token_id in usual) and b"".join(self._text[id_] for id_ in usual) == text:
            return usual
        token_ids, start = [], 0
        while start < len(text):
            ends = range(min(start + self._longest, len(text)), start, -1)
            if (end := next((end for end in ends if text[start:end] in self._ids), None)) is None:
                self.unspellable = text[start]
                break
            token_ids.append(self._ids[text[start:end]])
            start = end
        return token_ids
