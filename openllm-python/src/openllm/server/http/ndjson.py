"""A stream of JSON, one value to a line."""

from openllm.server.http.encoding import json_pieces, to_ascii_json
from openllm.server.http.sse import StreamFormat


def line(data: object, name: str | None = None) -> bytes:
    return to_ascii_json(data) + b"\n"


async def large_line(data: object) -> bytes:
    """The same bytes, for data that may take long to encode."""
    return b"".join([piece async for piece in json_pieces(data)]) + b"\n"


FORMAT = StreamFormat("application/x-ndjson", line, comment=b"")
"""It has no comments, and clients fail at an empty line."""
