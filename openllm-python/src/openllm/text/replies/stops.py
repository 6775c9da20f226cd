"""Finding strings in a text that arrives in pieces."""

from collections.abc import Sequence


class StopScanner:
    """Passes text on up to the first stop string, and holds back what may turn out to begin one."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self._held = ""
        self._num_matched = [0] * len(stops)
        """Of each stop. A longer match can never come back, so no place is tried twice."""
        self.hit: str | None = None
        self._after_hit = ""

    def feed(self, text: str) -> str:
        text = self._held + text
        if found := find_first(text, self._stops):
            start, self.hit = found
            self._held, self._after_hit = "", text[start + len(self.hit) :]
            return text[:start]
        self._num_matched = [
            len(text) - _beginning(text, stop, len(self._held) - num_matched)
            for stop, num_matched in zip(self._stops, self._num_matched, strict=True)
        ]
        start = len(text) - max(self._num_matched, default=0)
        self._held = text[start:]
        return text[:start]

    def pass_over(self) -> str:
        """Forget the hit, and return the text after it, which is still to be fed."""
        self.hit, self._num_matched = None, [0] * len(self._stops)
        return self._after_hit

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held


def find_first(text: str, needles: Sequence[str]) -> tuple[int, str] | None:
    """The needle that is complete first, and its start. Unlike the leftmost, it is the same however the text is cut."""
    found = [(start + len(needle), start, needle) for needle in needles if (start := text.find(needle)) >= 0]
    return min(found)[1:] if found else None


def find_beginning(text: str, needles: Sequence[str]) -> int:
    """Where the longest tail of the text starts that could grow into a needle; the text's length if none could."""
    return min((_beginning(text, needle, 0) for needle in needles), default=len(text))


def _beginning(text: str, needle: str, earliest: int) -> int:
    start = text.find(needle[0], max(0, earliest, len(text) - len(needle) + 1))
    while start >= 0 and not needle.startswith(text[start:]):
        start = text.find(needle[0], start + 1)
    return start if start >= 0 else len(text)
