"""A batch in OpenAI's format. Each body goes to the server's own handler, so it means what it means over HTTP."""

import contextlib
import functools
import json
import sqlite3
import uuid
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter
from pydantic_core import to_json
from starlette.responses import Response, StreamingResponse

from openllm.batch.job import Outcome, Row
from openllm.batch.json_lines import json_line, read_json_lines
from openllm.llm.llm import LLM
from openllm.server.access import Record
from openllm.server.catalog.catalog import Catalog
from openllm.server.errors import describe
from openllm.server.exchange import Exchange
from openllm.server.http.body import validate
from openllm.server.http.dialects import ROUTES
from openllm.server.images import body_room, caps_of
from openllm.settings import ServerSettings
from openllm_core.exceptions import UnsupportedError

URLS = ("/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages", "/v1/embeddings", "/v1/rerank")

_ROUTES = {route.path: route for route in ROUTES if route.path in URLS}


class Requests:
    def __init__(self, path: Path, settings: ServerSettings) -> None:
        self.path = path
        self._settings = settings

    def identity(self) -> Mapping[str, str]:
        return {"the prompt": "", "--served-model-name": repr(self._settings.served_model_name)}

    def rows(self) -> Iterator[Row]:
        with contextlib.closing(sqlite3.connect("")) as seen:  # With no name, it spills to a temporary file.
            seen.execute("CREATE TABLE ids (id TEXT PRIMARY KEY)")
            for row in read_json_lines(self.path, body_room(caps_of(self._settings))):
                problem = row.problem or _problem_of(row)
                if not problem and not seen.execute("INSERT OR IGNORE INTO ids VALUES (?)", [_id_of(row)]).rowcount:
                    problem = f"Line {row.line} has the custom_id of an earlier line: give each its own."
                yield row._replace(problem=problem)

    async def begin(self, llm: LLM) -> str:
        self._catalog = Catalog.of_one(llm, self._settings)
        return ""

    async def answer(self, row: Row) -> Outcome:
        route, request_id = _ROUTES[row.data["url"]], uuid.uuid4().hex
        body = validate(_body_type(route.path), row.data["body"], len(to_json(row.data["body"])))
        if getattr(body, "stream", False):
            raise UnsupportedError("A batch cannot stream: leave out stream.", param="stream")
        async with Exchange(self._catalog, Record(request_id), getattr(body, "cache_salt", None)) as exchange:
            reply = json.loads(await _encoded(await route.handler(exchange, body)))
        response = {"status_code": 200, "request_id": request_id, "body": reply}
        return Outcome(_record(row, request_id, response, None), num_tokens=exchange.usage.completion_tokens)

    def failure(self, row: Row, error: Exception) -> Outcome:
        """As with OpenAI, `error` is only for a line that got no HTTP status."""
        request_id = uuid.uuid4().hex
        if row.problem:
            problem = {"code": "invalid_request", "message": row.problem}
            return Outcome(_record(row, request_id, None, problem), row.problem)
        failure = describe(error, request_id)
        body = _ROUTES[row.data["url"]].errors.body(failure)
        response = {"status_code": failure.status, "request_id": request_id, "body": body}
        cure = " Or give that name with --served-model-name." if failure.code == "model_not_found" else ""
        return Outcome(_record(row, request_id, response, None), failure.message + cure)


def _problem_of(row: Row) -> str | None:
    if not {"custom_id", "url", "body"} & row.data.keys():
        return f"Line {row.line} has no custom_id, url or body. To ask something of each line, give --prompt."
    if not isinstance(row.data.get("custom_id"), str):
        return f"Line {row.line} needs a custom_id that is a string."
    if row.data.get("method", "POST") != "POST":
        return f"Line {row.line} has another method than POST."
    if row.data.get("url") not in URLS:
        return f"Line {row.line} needs a url that is one of {', '.join(URLS)}."
    return None if isinstance(row.data.get("body"), dict) else f"Line {row.line} needs a body that is an object."


def _id_of(row: Row) -> object:
    return row.data.get("custom_id")


@functools.cache
def _body_type(url: str) -> TypeAdapter[Any]:
    return TypeAdapter(_ROUTES[url].body)


async def _encoded(reply: object) -> bytes:
    if isinstance(reply, StreamingResponse):
        return b"".join([piece.encode() if isinstance(piece, str) else piece async for piece in reply.body_iterator])
    return bytes(reply.body) if isinstance(reply, Response) else to_json(reply, inf_nan_mode="null")


def _record(row: Row, request_id: str, response: object, error: object) -> str:
    return json_line({"id": f"batch_req_{request_id}", "custom_id": _id_of(row), "response": response, "error": error})
