"""Files with one JSON object on each line."""

import json
from collections.abc import Iterator
from pathlib import Path

from openllm.batch.job import Row
from openllm.server.http.body import has_too_many_nodes, parse_json
from openllm.server.limits import MAX_BODY_BYTES, MAX_JSON_NODES
from openllm_core.exceptions import ValidationError

SUFFIXES = (".jsonl", ".ndjson", ".json")


def read_json_lines(path: Path, image_room: int = 0) -> Iterator[Row]:
    """Blank lines are no rows. Bytes that are not UTF-8 spoil only their own line."""
    is_first, cap = True, MAX_BODY_BYTES + image_room
    with path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
        for number, line in enumerate(iter(lambda: file.readline(cap + 1), ""), 1):
            if is_first and line.lstrip().startswith("["):
                raise ValidationError(f"{path} is a JSON array: put each object on a line, as `jq -c '.[]'` does.")
            rest = line
            while rest and not rest.endswith("\n"):
                rest = file.readline(MAX_BODY_BYTES)
            if line.strip():
                is_first = False
                yield _row(number, line.encode(errors="surrogateescape"), cap)


def _row(number: int, line: bytes, cap: int) -> Row:
    if len(line) > cap or has_too_many_nodes(line):
        caps = f"{cap >> 20} MiB, or {MAX_JSON_NODES} strings, arrays and objects"
        return Row(number, {}, f"Line {number} has over {caps}.")
    try:
        data = parse_json(line.rstrip())
    except ValueError as error:
        return Row(number, {}, f"Line {number} {str(error).replace('at line 1 column', 'at column')}.")
    return Row(number, data) if isinstance(data, dict) else Row(number, {}, f"Line {number} is not a JSON object.")


def json_line(data: object) -> str:
    """Readable in any script, but for the characters at which some readers would split the line."""
    return json.dumps(data, ensure_ascii=False).translate(_LINE_BREAKS) + "\n"


_LINE_BREAKS = {code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}
