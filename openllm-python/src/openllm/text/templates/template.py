"""Chat templates, rendered as transformers renders them."""

import contextlib
import textwrap
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, Literal

from openllm.text.templates.messages import Message
from openllm_core.exceptions import ValidationError

PLAIN_TEMPLATE = r"""
{%- for message in messages %}{{ message.role | capitalize }}: {{ message.content }}{{ '\n' }}{% endfor %}
{%- if add_generation_prompt %}Assistant:{% endif %}"""
"""For a model that has no template, and no family with one."""

PLAIN_STOPS = ("\nUser:", "\nAssistant:", "\nSystem:")
"""Such a model has no token that ends a turn, and would go on to write the next."""

BARE_TEMPLATE = r"{{ messages | map(attribute='content') | join('\n') }}"
"""For a model that knows no turns, and answers one prompt about an image, such as `caption en`."""

FAMILY_TEMPLATE = r"""
{%- set state = namespace(system=system_message) %}
{%- for message in messages %}
  {%- if message.role == 'system' %}
    {%- set state.system = message.content %}
  {%- elif message.role == 'user' %}
    {{- instruction_format.format(instruction=message.content, system_message=state.system).lstrip() }}
    {%- set state.system = '' %}
  {%- else %}
    {{- message.content ~ '\n\n' }}
  {%- endif %}
{%- endfor %}"""
"""A family knows the format of one instruction only, so a conversation repeats it."""

_PARAMETERS = {
    "type": "object",
    "properties": {"text": {"type": "string", "description": "Text"}},
    "required": ["text"],
}
PROBE_DESCRIPTION = "Finds 730194859."
PROBE_TOOLS = [
    {"type": "function", "function": {"name": "find", "description": PROBE_DESCRIPTION, "parameters": _PARAMETERS}}
]
"""With every field that a template may insist on."""

_PROBE_TEXT = "730194860"
"""Digits, which no filter of a template changes."""
_DEFAULTS: tuple[Mapping[str, Any], ...] = (
    {"tools": None, "documents": None},
    {"tools": [], "documents": None},
    {"tools": None, "documents": None, "functions": "", "datetime": ""},
)


class ChatTemplate:
    def __init__(self, source: str, constants: Mapping[str, str], origin: str = "the model") -> None:
        """`origin` is where it comes from, for refusals."""
        from openllm.text.templates.sandbox import BoundedTemplate

        self.source = source
        self._constants = constants
        self._name = f"The chat template of {origin}"
        self._compiled = BoundedTemplate(source, self._name)

    def check(self) -> None:
        """Refuse a template that would not show the model what the user says."""
        if "messages" not in self.source or self._content_form is None:
            raise self._leaves_message_out()

    def render(self, variables: Mapping[str, Any]) -> str:
        if self._content_form is None:
            raise self._leaves_message_out()
        if self._content_form == "parts":
            variables = {**variables, "messages": list(map(_with_parts, variables["messages"]))}
        return self._run(variables)

    def probe(self, messages: Sequence[Message], **variables: Any) -> str | None:
        """The prompt for a conversation of our own making, or None if the template refuses it."""
        try:
            return self.render({"messages": messages, "add_generation_prompt": False, **variables})
        except ValidationError:
            return None

    @cached_property
    def _content_form(self) -> Literal["text", "parts"] | None:
        """How it takes a message's content. Vision models' templates go through a list of parts, and skip a string."""
        message = {"role": "user", "content": _PROBE_TEXT}
        as_text = self._shows(message)
        if not as_text and self._shows(_with_parts(message)):
            return "parts"
        return None if as_text is False else "text"

    def _shows(self, message: Message) -> bool | None:
        """None if it refuses the message, which may be for want of a variable that requests bring."""
        for tools in (None, PROBE_TOOLS):
            try:
                return _PROBE_TEXT in self._run({"messages": [message], "tools": tools, "add_generation_prompt": True})
            except ValidationError:
                continue
        return None

    @cached_property
    def _defaults(self) -> Mapping[str, Any]:
        """What it needs in order to run at all."""
        plain = {"messages": [{"role": "user", "content": _PROBE_TEXT}], "add_generation_prompt": True}
        for defaults in _DEFAULTS:
            with contextlib.suppress(Exception):
                self._compiled.run({**defaults, **self._constants, **plain})
                return defaults
        return _DEFAULTS[0]

    def _run(self, variables: Mapping[str, Any]) -> str:
        given = {name: value for name, value in variables.items() if value is not None or name != "tools"}
        try:
            return self._compiled.run({**self._defaults, **self._constants, **given})
        except Exception as error:  # A template is a program: messages that it did not expect can raise anything.
            reason = textwrap.shorten(str(error)[:1000], 500, placeholder=" ...")
            raise ValidationError(f"The chat template refused the messages: {reason}", param="messages") from error

    def _leaves_message_out(self) -> ValidationError:
        fault = "leaves the user's message out" if self.source.strip() else "is empty"
        return ValidationError(
            f"{self._name} {fault}: it must be Jinja that prints the content of each of `messages`.",
            param="chat_template",
        )


def _with_parts(message: Message) -> Message:
    content = message["content"]
    return {**message, "content": [{"type": "text", "text": content}]} if isinstance(content, str) else message
