"""What the text layer needs of a tokenizer. A backend whose files hold their own vocabulary implements this too."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol


class Tokenizer(Protocol):
    """Its methods may be called from any thread."""

    @property
    def vocab_size(self) -> int: ...

    @property
    def special_tokens(self) -> Mapping[str, str]:
        """The named tokens that chat templates refer to, such as `bos_token`."""

    @property
    def special_ids(self) -> frozenset[int]:
        """The tokens that `skip_special_tokens` hides."""

    @property
    def added_tokens(self) -> Mapping[str, int]:
        """The tokens that `encode` finds before it splits a text, special or not."""

    @property
    def infill_tokens(self) -> Mapping[str, str]:
        """Those that a GGUF file names for fill-in-the-middle, by their roles, such as `prefix`."""

    @property
    def response_template(self) -> Mapping[str, Any] | None:
        """The checkpoint's own description of its replies."""

    @property
    def chat_templates(self) -> Mapping[str, str]:
        """The checkpoint's Jinja templates by name: none, `default`, or also `tool_use`."""

    @property
    def drops_first_space(self) -> bool:
        """Whether a space that begins a text only marks a word's start, as in SentencePiece."""

    def token_id(self, token: str) -> int | None: ...

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        """Never truncates, and lets other threads run meanwhile."""

    def decode(self, token_ids: Sequence[int], *, skip_special_tokens: bool) -> str: ...

    def token_bytes(self, token_id: int) -> bytes:
        """What the token adds in the middle of a text. It is empty for an id that only pads the model's vocabulary."""

    def to_json(self) -> str:
        """The tokenizer in the format of the `tokenizers` library, for constraints."""


def encode_with_one_bos(tokenizer: Tokenizer, text: str) -> list[int]:
    """Encode with the tokenizer's special tokens, but add no BOS to a text that brings its own."""
    token_ids = tokenizer.encode(text, add_special_tokens=True)
    bos = tokenizer.special_tokens.get("bos_token")
    if bos and text.startswith(bos):
        bos_id = tokenizer.token_id(bos)
        if token_ids[:2] == [bos_id, bos_id] and tokenizer.encode("", add_special_tokens=True)[:1] == [bos_id]:
            del token_ids[0]
    return token_ids
