"""The Jinja that chat templates are written for. They come with checkpoints, so they run in a sandbox."""

import json
import re
import sys
from collections.abc import Mapping
from contextvars import ContextVar
from datetime import datetime
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.nodes
import jinja2.parser
import jinja2.runtime
import jinja2.sandbox
import jinja2.utils

from openllm_core.exceptions import ValidationError

MAX_STEPS = 2**22
"""Look-ups and calls for one prompt. Some templates go through all the messages once for each message."""
MAX_PROMPT_CHARACTERS = 2**26

_GO_TEMPLATE = re.compile(r"\{\{-?\s*(if |range )?\$?\.[A-Z]")

_BYTES_PER_STEP = 2048

_steps_taken = ContextVar("steps_taken", default=0)


class BoundedTemplate:
    """A compiled template, whose every run is bounded."""

    def __init__(self, source: str, name: str) -> None:
        try:
            self._template = _Sandbox().from_string(source)
        except jinja2.TemplateSyntaxError as error:
            is_go = _GO_TEMPLATE.search(source)
            hint = " It looks like a Go template of Ollama's: give the model's Jinja one." if is_go else ""
            reason = str(error.message).rstrip(".")
            message = f"{name} is not valid Jinja, at line {error.lineno}: {reason}.{hint}"
            raise ValidationError(message, param="chat_template") from error
        except (RecursionError, SyntaxError) as error:  # Python's own limits on nesting, or a stray `break`.
            raise ValidationError(f"{name} cannot be compiled: {error}.", param="chat_template") from error

    def run(self, variables: Mapping[str, Any]) -> str:
        _steps_taken.set(0)
        pieces, length = [], 0
        for piece in self._template.generate(variables):
            if (length := length + len(piece)) > MAX_PROMPT_CHARACTERS:
                raise OverflowError(f"the prompt would have more than {MAX_PROMPT_CHARACTERS} characters")
            pieces.append(piece)
        return "".join(pieces)


class _GenerationTag(jinja2.ext.Extension):
    """`{% generation %}` marks the assistant's text for training, and renders as its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> jinja2.nodes.Node:
        line = next(parser.stream).lineno
        return jinja2.nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


class _Namespace(jinja2.utils.Namespace):
    """A template adds to a text here, and copies all of it each time."""

    def __setitem__(self, name: str, value: Any) -> None:
        _count_steps(1 + sys.getsizeof(value) // _BYTES_PER_STEP)
        super().__setitem__(name, value)


class _Sandbox(jinja2.sandbox.ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset(["*"])

    def __init__(self) -> None:
        super().__init__(trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, jinja2.ext.loopcontrols])
        self.filters["tojson"] = _to_json
        self.globals["namespace"] = _Namespace
        self.globals.update(raise_exception=_refuse, strftime_now=lambda pattern: datetime.now().strftime(pattern))

    def getattr(self, obj: Any, attribute: str) -> Any:
        _count_steps()
        return super().getattr(obj, attribute)

    def getitem(self, obj: Any, argument: Any) -> Any:
        _count_steps()
        return super().getitem(obj, argument)

    def call(self, context: jinja2.runtime.Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        _count_steps()
        return super().call(context, function, *args, **kwargs)

    def call_binop(self, context: jinja2.runtime.Context, operator: str, left: Any, right: Any) -> Any:
        """A template may repeat a text as often as a caller's variable says."""
        for items, times in ((left, right), (right, left)):
            is_repeated = isinstance(items, str | list | tuple) and isinstance(times, int)
            if is_repeated and len(items) * times > MAX_STEPS:
                raise OverflowError(f"it would repeat something to a length of more than {MAX_STEPS}")
        return super().call_binop(context, operator, left, right)


def _count_steps(count: int = 1) -> None:
    _steps_taken.set(taken := _steps_taken.get() + count)
    if taken > MAX_STEPS:
        raise OverflowError(f"they take it more than {MAX_STEPS} steps. Send fewer messages or tools.")


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own filter sorts keys and escapes for HTML, which no model was trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
