"""Server-sent events, from bytes that may be cut anywhere."""


class EventParser:
    """Keeps the unfinished line and event between reads. Only `data` fields matter to us."""

    def __init__(self) -> None:
        self._unfinished = b""
        self._ended_with_cr = False
        self._data: list[bytes] = []

    def feed(self, chunk: bytes) -> list[bytes]:
        """Return the data of the events that this chunk completes."""
        if self._ended_with_cr:
            chunk = chunk.removeprefix(b"\n")
        self._ended_with_cr = chunk.endswith(b"\r")
        # Bytes split at CR and LF alone; text would split at U+2028 too.
        lines = (self._unfinished + chunk).splitlines()
        self._unfinished = lines.pop() if lines and not chunk.endswith((b"\r", b"\n")) else b""
        events = []
        for line in lines:
            name, _, value = line.partition(b":")
            if name == b"data":
                self._data.append(value.removeprefix(b" "))
            elif not line and self._data:
                events.append(b"\n".join(self._data))
                self._data.clear()
        return events
