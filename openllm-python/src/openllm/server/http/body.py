"""Read a request's body within the caps, and turn it into a model or a one-line refusal."""

import asyncio
import codecs
import contextlib
import re
from collections.abc import Collection, Sized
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
_COMMAS_PER_NODE = 4
_OTHERS_IMAGE_FIELDS = ("image", "images", "image_data", "multi_modal_data")
"""Where other servers take images beside a prompt. As unknown keys they would go unseen."""


def _whole(value: object) -> object:
    return int(value) if isinstance(value, float) and value.is_integer() else value


Integer = Annotated[int, pydantic.BeforeValidator(_whole)]
"""JSON has one kind of number, so 40.0 is an integer."""

Items = Annotated[list[T], pydantic.Field(fail_fast=True)]
"""A list whose checking ends at the first bad item, so that a million bad items are no more work than one."""


def _note_image(text: str, info: pydantic.ValidationInfo) -> str:
    if info.context is not None:
        info.context[id(text)] = len(text)  # By identity, since a union may check one value twice.
    return text


ImageData = Annotated[str, pydantic.AfterValidator(_note_image)]
"""An image file as base64, or a `data:` URL of it. It does not count towards `MAX_BODY_BYTES`."""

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
        for name in _OTHERS_IMAGE_FIELDS:
            holds_options = name == "image" and isinstance(given.get(name), dict)  # As in OpenAI's Responses.
            if given.get(name) and name not in cls.model_fields and not holds_options:
                raise ValidationError(
                    f"{name} is not read here: images belong in a message of a chat, in this API's own form.",
                    param=name,
                )
        return given


def only_types(param: str, *known: str, left_out: Collection[str] = ()) -> pydantic.BeforeValidator:
    """Refuse an object of any other `type` as unsupported. The APIs have dozens, and gain more."""

    def check(data: object) -> object:
        match data:
            case {"type": str(kind)} if kind not in known and kind not in left_out:
                message = f"The type {kind[:100]!r} is not supported in {param}: use {' or '.join(known)}."
                raise UnsupportedError(message, param=param)
        return data

    return pydantic.BeforeValidator(check)


async def read_body(request: Request, image_room: int = 0) -> bytes:
    """Only a POST and a DELETE have one. Other requests may come with no key, and what they send is not kept."""
    if request.method not in BODY_METHODS:
        return b""
    cap = MAX_BODY_BYTES + image_room
    if int(request.headers.get("content-length", 0)) > cap:
        raise too_large(image_room)
    chunks, size, num_commas = [], 0, 0
    try:
        async with asyncio.timeout(READ_SECONDS):
            async for chunk in request.stream():
                chunks.append(chunk)
                size += len(chunk)
                num_commas += chunk.count(b",")
                if size > cap:
                    raise too_large(image_room)
                if size > MAX_BODY_BYTES and num_commas > MAX_JSON_NODES * _COMMAS_PER_NODE:
                    raise too_large()  # Base64 has none, and so many numbers would take seconds to parse.
    except ClientDisconnect:
        raise hung_up() from None
    except TimeoutError:
        raise late_body() from None
    return b"".join(chunks)


async def read_json(request: Request, adapter: pydantic.TypeAdapter[Any] | None = None, image_room: int = 0) -> object:
    """Parse the body as JSON whatever its content type says, as `curl -d` needs. Nothing else is ever decoded.

    It may be larger than others by `image_room`, if that is all `ImageData`.
    """
    body = await read_body(request, image_room)
    async with turn_for(body):
        _check_nodes(body)
    async with turn_for(body):
        data = _parse_body(body)
    if adapter is None:
        return data
    async with turn_for(body):
        return validate(adapter, data, len(body))


def too_large(image_room: int = 0) -> Failure:
    message = f"The body is over this server's limit of {MAX_BODY_BYTES} bytes"
    if image_room:
        message += f", and {image_room} more for images: send fewer or smaller ones, or raise --max-image-bytes"
    return Failure(413, "body_too_large", f"{message}.")


def turn_for(body: Sized) -> contextlib.AbstractAsyncContextManager[None]:
    return turn() if len(body) > SMALL_BODY_BYTES else contextlib.nullcontext()


def _check_nodes(body: bytes) -> None:
    if has_too_many_nodes(body):
        message = f"The body is over this server's limit of {MAX_JSON_NODES} strings, arrays and objects."
        raise Failure(413, "body_too_large", message)


def _parse_body(body: bytes) -> object:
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
    unescaped = body.replace(b"\\\\", b"").replace(b'\\"', b"") if b"\\" in body else body
    num_strings = unescaped.count(b'"') // 2
    if num_strings > MAX_JSON_NODES:
        return True
    outside_strings = b"".join(unescaped.split(b'"')[::2])
    return num_strings + outside_strings.count(b"[") + outside_strings.count(b"{") > MAX_JSON_NODES


def validate(adapter: pydantic.TypeAdapter[T], data: object, size: int = 0) -> T:
    """`size` is that of the JSON, if it may have been let past the cap for its images."""
    image_sizes: dict[int, int] = {}
    try:
        body = adapter.validate_python(data, context=image_sizes)
    except pydantic.ValidationError as error:
        raise _refusal(error.errors(include_url=False, include_input=False), data) from None
    if size - sum(image_sizes.values()) > MAX_BODY_BYTES:
        raise too_large()
    return body


def _refusal(problems: list[ErrorDetails], data: object) -> ValidationError:
    # Each branch of a union reports a problem. The branch that got furthest is the one that was meant.
    problem = max(problems, key=lambda problem: (problem["type"] == "value_error", len(_path(problem, data))))
    cause = problem.get("ctx", {}).get("error")
    if isinstance(cause, ValidationError):
        return cause
    param = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in _path(problem, data))[:200]
    param = param.removeprefix(".")
    message = "Input should be an object" if problem["type"] == "model_type" else problem["msg"]
    return ValidationError(f"{param or 'The body'}: {message}", param=param or None)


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
