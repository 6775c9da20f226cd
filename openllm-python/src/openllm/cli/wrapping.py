"""Break streamed text at spaces, where a terminal would break it inside a word."""

import re

# A space and a short word, which may move to the next line; a run that stays where it is; or a line's end.
# Scripts from U+2E80 on need no space to break at, so their text is never held back.
_PIECE = re.compile(r" [^ \n\u2e80-\U0010ffff]{0,24}|[^ \n]+|\n")


class WordWrapper:
    """Leaves fenced code alone, so that it can be copied."""

    def __init__(self, num_columns: int) -> None:
        self._num_columns = num_columns
        self._column = 0
        self._line = ""
        self._held = ""
        self._is_in_code = False

    def feed(self, text: str) -> str:
        """What can be printed now. The last word waits, since its length is not known yet."""
        pieces = _PIECE.findall(self._held + text)
        self._held = pieces.pop() if pieces and pieces[-1].startswith(" ") else ""
        return "".join(map(self._place, pieces))

    def flush(self) -> str:
        held, self._held = self._held, ""
        return self._place(held)

    def _place(self, piece: str) -> str:
        from wcwidth import wcswidth

        if piece == "\n":
            self._is_in_code ^= self._line.lstrip().startswith("```")
            self._column, self._line = 0, ""
            return piece
        self._line += piece
        width = wcswidth(piece.expandtabs())
        if piece.startswith(" ") and not self._is_in_code and self._column + width >= self._num_columns:
            self._column = width - 1
            return "\n" + piece[1:]
        self._column = (self._column + width) % self._num_columns
        return piece
