"""Which of a reply's tokens make up its text, without the thoughts, the calls and the end."""

from collections.abc import Callable, Sequence

from openllm_core.backend import Logprobs
from openllm_core.schemas import TextToken

_FEW = 4
"""So many tokens may have waited as the start of a marker. More are thoughts, and the text is the last match."""


class TextTokens:
    def __init__(self, token_bytes: Callable[[int], bytes]) -> None:
        self._token_bytes = token_bytes
        self._waiting: list[tuple[int, bytes, Logprobs]] = []
        """Text comes later than its tokens while it may turn out to be a marker."""
        self._begun: TextToken | None = None
        """The first that waits, as far as it is text already. It is given out once, when its end is known."""

    def take(self, token_ids: Sequence[int], rows: Sequence[Logprobs], text: str, *, is_over: bool) -> list[TextToken]:
        """`text` is what the answer has gained with these tokens. If it `is_over`, it gains no more."""
        self._waiting += [(id_, self._token_bytes(id_), row) for id_, row in zip(token_ids, rows, strict=False)]
        taken = self._take_text(text.encode()) if text else []
        if is_over and self._begun:
            taken.append(self._begun)
            self._begun = None
        return taken

    def _take_text(self, text: bytes) -> list[TextToken]:
        waiting, begun = self._waiting, self._begun
        written = b"".join(piece for _, piece, _ in waiting)
        start = 0 if written.startswith(text) and len(waiting) <= _FEW else written.rfind(text)
        start, end = (start, start + len(text)) if start >= 0 else (0, len(written))  # Its bytes are no UTF-8.
        taken, self._waiting, self._begun = [], [], None
        for token_id, piece, row in waiting:
            part, rest = piece[max(start, 0) : max(end, 0)], piece[max(end, 0) :]
            token = TextToken(token_id, [*(begun.utf8 if begun else ()), *part], row)
            if rest:
                self._waiting.append((token_id, rest, row))
            if token.utf8 and rest:
                self._begun = token
            elif token.utf8:
                taken.append(token)
            start, end, begun = start - len(piece), end - len(piece), None
        return taken
