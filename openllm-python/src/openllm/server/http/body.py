"""Read a request's body within the caps, and turn it into a model or a one-line refusal."""

import asyncio
import codecs
import contextlib
import re
from collections.abc import Sized
from typing import Annotated, Any, ClassVar, TypeVar

import pydantic
from pydantic_core import ErrorDetails, from_json
from starlette.requests import ClientDisconnect, Request

from openllm.server.errors import Failure
from openllm.server.http.encoding import turn
from openllm.server.http.watch import hung_up
from openllm.server.limits import MAX_BODY_BYTES, MAX_DEPTH, MAX_JSON_NODES, SMALL_BODY_BYTES
from openllm_core.exceptions import UnsupportedError, ValidationError

T = TypeVar("T")

READ_SECONDS = 60.0
BODY_METHODS = ("POST", "DELETE")


def _whole(value: object) -> object:
    return int(value) if isinstance(value, float) and value.is_integer() else value


Integer = Annotated[int, pydantic.BeforeValidator(_whole)]
"""JSON has one kind of number, so 40.0 is an integer."""

Items = Annotated[list[T], pydantic.Field(fail_fast=True)]
"""A list whose checking ends at the first bad item, so that a million bad items are no more work than one."""

Refusals = tuple[tuple[str, tuple[object, ...]], ...]
"""Options that other servers have and this one cannot honour, each with the values that ask for nothing."""


class Body(pydantic.BaseModel):
    """A JSON object on the wire. Null is absent, unknown keys are harmless, and types are not guessed at."""

    model_config = pydantic.ConfigDict(
        strict=True, extra="allow", allow_inf_nan=False, defer_build=True, use_attribute_docstrings=True
    )

    refused: ClassVar[Refusals] = ()

    def given(self, *names: str) -> dict[str, Any]:
        """Those of the named fields, declared or not, that the client set."""
        return {name: getattr(self, name) for name in names if name in self.model_fields_set}

    @pydantic.model_validator(mode="before")
    @classmethod
    def _drop_nulls_and_refuse(cls, data: object) -> object:
        if not isinstance(data, dict):
            return data
        given = {key: value for key, value in data.items() if value is not None}
        for name, neutral in cls.refused:
            if name in given and given[name] not in neutral:
                raise UnsupportedError(f"{name} is not supported: leave it out.", param=name)
        return given


async def read_body(request: Request) -> bytearray:
    """Only a POST and a DELETE have one. Other requests may come with no key, and what they send is not kept."""
    if request.method not in BODY_METHODS:
        return bytearray()
    too_large = Failure(413, "body_too_large", f"The body is over this server's limit of {MAX_BODY_BYTES} bytes.")
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_large
    body = bytearray()
    try:
        async with asyncio.timeout(READ_SECONDS):
            async for chunk in request.stream():
                body += chunk
                if len(body) > MAX_BODY_BYTES:
                    raise too_large
    except ClientDisconnect:
        raise hung_up() from None
    except TimeoutError:
        raise late_body() from None
    return body


async def read_json(request: Request, adapter: pydantic.TypeAdapter[Any] | None = None) -> object:
    """Parse the body as JSON whatever its content type says, as `curl -d` needs. Nothing else is ever decoded."""
    body = await read_body(request)
    async with turn_for(body):
        data = _parse_body(body)
    if adapter is None:
        return data
    async with turn_for(body):
        return validate(adapter, data)


def turn_for(body: Sized) -> contextlib.AbstractAsyncContextManager[None]:
    return turn() if len(body) > SMALL_BODY_BYTES else contextlib.nullcontext()


def _parse_body(body: bytearray) -> object:
    if has_too_many_nodes(body):
        message = f"The body is over this server's limit of {MAX_JSON_NODES} strings, arrays and objects."
        raise Failure(413, "body_too_large", message)
    try:
        return parse_json(body.removeprefix(codecs.BOM_UTF8) or b"{}")
    except ValueError as error:
        raise Failure(400, "invalid_json", f"The body {error}.") from None


def parse_json(text: bytes | bytearray) -> Any:
    """The `ValueError` holds the cause and the cure, to follow the name of what was parsed."""
    text = text.removeprefix(codecs.BOM_UTF8)
    try:
        return from_json(text, allow_inf_nan=False)
    except ValueError as error:
        raise ValueError(_explain(text, str(error))) from None


def _explain(text: bytes | bytearray, error: str) -> str:
    problem, _, place = error.rpartition(" at ")
    if text.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "is in UTF-16: send it as UTF-8"
    if "hex escape" in problem:  # The parser's two errors about surrogates. Bad digits are an "invalid escape".
        return f"has a lone surrogate, such as half an emoji, at {place}: cut texts only between whole characters"
    if problem == "invalid unicode code point":
        return f"is not UTF-8 in a string at {place}: send it as UTF-8, and cut texts only between whole characters"
    if problem == "recursion limit exceeded":
        return f"is over this server's limit of {MAX_DEPTH} levels of JSON at {place}: nest it less deeply"
    if problem == "number out of range":
        return f"has a number with too many digits at {place}: send it as a string"
    if problem.startswith("EOF"):
        return f"ends before its JSON does, at {place}: look for a missing quote or bracket"
    line, column = map(int, re.findall(r"\d+", place))
    if re.match(rb"NaN|Infinity", text.split(b"\n", line)[line - 1][column - 1 :]):
        return f"has NaN or Infinity at {place}, which JSON lacks: give a finite number"
    return f"is not JSON: {error}"


def late_body() -> Failure:
    return Failure(408, "body_timeout", f"The body did not arrive within {READ_SECONDS:g} s.")


def has_too_many_nodes(body: bytes | bytearray) -> bool:
    if len(body) <= 2 * MAX_JSON_NODES:
        return False
    unescaped = body.replace(b"\\\\", b"").replace(b'\\"', b"")
    num_strings = unescaped.count(b'"') // 2
    if num_strings > MAX_JSON_NODES:
        return True
    outside_strings = b"".join(unescaped.split(b'"')[::2])
    return num_strings + outside_strings.count(b"[") + outside_strings.count(b"{") > MAX_JSON_NODES


def validate(adapter: pydantic.TypeAdapter[T], data: object) -> T:
    try:
        return adapter.validate_python(data)
    except pydantic.ValidationError as error:
        problems = error.errors(include_url=False, include_input=False)
    # Each branch of a union reports a problem. The branch that got furthest is the one that was meant.
    problem = max(problems, key=lambda problem: (problem["type"] == "value_error", len(_path(problem, data))))
    cause = problem.get("ctx", {}).get("error")
    if isinstance(cause, ValidationError):
        raise cause
    param = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in _path(problem, data))[:200]
    param = param.removeprefix(".")
    message = "Input should be an object" if problem["type"] == "model_type" else problem["msg"]
    raise ValidationError(f"{param or 'The body'}: {message}", param=param or None)


def _path(problem: ErrorDetails, data: Any) -> list[str | int]:
    """Where the problem lies in the client's JSON, without pydantic's names for the branches of unions."""
    path: list[str | int] = []
    for place, step in enumerate(problem["loc"], 1):
        is_branch = isinstance(data, dict) and data.get("type") == step and place < len(problem["loc"])
        if (isinstance(data, dict) and step in data and not is_branch) or (
            isinstance(data, list) and isinstance(step, int)
        ):
            data = data[step]  # type: ignore[index]
            path.append(step)
    if problem["type"] == "missing" and path[-1:] != [problem["loc"][-1]]:
        path.append(problem["loc"][-1])
    return path
