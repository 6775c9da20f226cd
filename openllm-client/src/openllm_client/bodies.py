"""Requests as plain data. They hold only what the caller set, so that the server's defaults apply to the rest."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from openllm_core import GenerationConfig, LLMConfig
from openllm_core.exceptions import UnsupportedError
from openllm_core.json_schemas import closed
from openllm_core.settings import fields_of

if TYPE_CHECKING:
    from pydantic import BaseModel

Message = Mapping[str, Any]
ResponseFormat = Mapping[str, Any] | type["BaseModel"]

_NOT_IN_A_CHAT_REPLY = ("logprobs", "prompt_logprobs")
_ALIASES = {alias: name for name, field in fields_of(GenerationConfig).items() for alias in field.aliases}


def without_unset(**values: Any) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}


def generation(
    prompt: str,
    llm_config: LLMConfig | Mapping[str, Any] | None,
    stop: str | Sequence[str] | None,
    adapter_name: str | None,
    overrides: Mapping[str, Any],
) -> dict[str, Any]:
    fields = dict(llm_config.model_dump(flatten=True) if isinstance(llm_config, LLMConfig) else llm_config or {})
    nested = fields.pop("generation_config", None) or {}
    fields = _by_own_names(nested) | _by_own_names(fields) | without_unset(**overrides)
    if "response_format" in fields:
        fields["response_format"] = _as_data(fields["response_format"])
    stop = [stop] if isinstance(stop, str) else stop
    return without_unset(prompt=prompt, llm_config=fields or None, stop=stop, adapter_name=adapter_name)


def chat(
    messages: Sequence[Message],
    tools: Sequence[Mapping[str, Any]] | None,
    tool_choice: str | Mapping[str, Any] | None,
    response_format: ResponseFormat | None,
    chat_template_kwargs: Mapping[str, Any] | None,
    overrides: Mapping[str, Any],
) -> dict[str, Any]:
    return _chat_fields(overrides) | without_unset(
        messages=messages,
        tools=tools,
        tool_choice=tool_choice,
        response_format=_as_data(response_format),
        chat_template_kwargs=chat_template_kwargs,
    )


def _by_own_names(settings: Mapping[str, Any]) -> dict[str, Any]:
    """At the server an alias wins, so a config's `max_tokens` would beat the keyword `max_new_tokens`."""
    given = without_unset(**settings)
    return {_ALIASES.get(name, name): given[name] for name in sorted(given, key=lambda name: name in _ALIASES)}


def _as_data(response_format: ResponseFormat | None) -> Mapping[str, Any] | None:
    if not isinstance(response_format, type):
        return response_format
    schema = {"name": response_format.__name__, "schema": closed(response_format.model_json_schema())}
    return {"type": "json_schema", "json_schema": schema}


def _chat_fields(overrides: Mapping[str, Any]) -> dict[str, Any]:
    # OpenAI's route ignores keys that it does not know, so a misspelt one must be caught here.
    config = GenerationConfig().updated(**{name: value for name, value in overrides.items() if name != "cache_salt"})
    for name in _NOT_IN_A_CHAT_REPLY:
        if getattr(config, name) is not None:
            raise UnsupportedError(f"The client's chat does not return {name}. Use generate.", param=name)
    if config.n > 1:
        raise UnsupportedError("The client's chat returns one answer. Call it n times, or use generate.", param="n")
    return without_unset(**overrides)
