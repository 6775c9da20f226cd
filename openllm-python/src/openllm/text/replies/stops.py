"""Finding strings in a text that arrives in pieces."""

from collections.abc import Sequence


class StopScanner:
    """Passes text on up to the first stop string, and holds back what may turn out to begin one."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self._held = ""
        self.hit: str | None = None

    def feed(self, text: str) -> str:
        text = self._held + text
        if found := find_first(text, self._stops):
            start, self.hit = found
            self._held = ""
            return text[:start]
        start = find_beginning(text, self._stops)
        self._held = text[start:]
        return text[:start]

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held


def find_first(text: str, needles: Sequence[str]) -> tuple[int, str] | None:
    """The needle that is complete first, and its start. Unlike the leftmost, it is the same however the text is cut."""
    found = [(start + len(needle), start, needle) for needle in needles if (start := text.find(needle)) >= 0]
    return min(found)[1:] if found else None


def find_beginning(text: str, needles: Sequence[str]) -> int:
    """Where the longest tail of the text starts that could grow into a needle; the text's length if none could."""
    earliest = len(text)
    for needle in needles:
        start = text.find(needle[0], max(0, len(text) - len(needle) + 1), earliest)
        while start >= 0 and not needle.startswith(text[start:]):
            start = text.find(needle[0], start + 1, earliest)
        if start >= 0:
            earliest = start
    return earliest
