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

    def take(self, token_ids: Sequence[int], rows: Sequence[Logprobs], text: str) -> list[TextToken]:
        """`text` is what the answer has gained with these tokens."""
        self._waiting += [(id_, self._token_bytes(id_), row) for id_, row in zip(token_ids, rows, strict=False)]
        if not text:
            return []
        waiting, wanted = self._waiting, text.encode()
        written = b"".join(piece for _, piece, _ in waiting)
        start = 0 if written.startswith(wanted) and len(waiting) <= _FEW else written.rfind(wanted)
        start, end = (start, start + len(wanted)) if start >= 0 else (0, len(written))  # Its bytes are no UTF-8.
        taken, self._waiting = [], []
        for token_id, piece, row in waiting:
            if part := piece[max(start, 0) : max(end, 0)]:
                taken.append(TextToken(token_id, list(part), row))
            if rest := piece[max(end, 0) :]:
                self._waiting.append((token_id, rest, row))
            start, end = start - len(piece), end - len(piece)
        return taken
