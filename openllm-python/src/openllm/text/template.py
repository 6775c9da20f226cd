"""Chat templates, rendered as transformers renders them."""

from collections.abc import Mapping
from typing import Any

from openllm_core.exceptions import ValidationError

PLAIN_TEMPLATE = r"""
{%- for message in messages %}{{ message.role | capitalize }}: {{ message.content }}{{ '\n' }}{% endfor %}
{%- if add_generation_prompt %}Assistant:{% endif %}"""
"""For a model that has no template, and no family with one."""

PLAIN_STOPS = ("\nUser:", "\nAssistant:", "\nSystem:")
"""Such a model has no token that ends a turn, and would go on to write the next."""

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


class ChatTemplate:
    def __init__(self, source: str, constants: Mapping[str, str]) -> None:
        from openllm.text.sandbox import compile_template

        self.source = source
        self._constants = constants
        self._template = compile_template(source)

    def render(self, variables: Mapping[str, Any]) -> str:
        try:
            return self._template.render({"tools": None, "documents": None, **self._constants, **variables})
        except Exception as error:  # A template is a program: messages that it did not expect can raise anything.
            raise ValidationError(f"The chat template refused the messages: {error}", param="messages") from error
