"""A request's tools: checking them, and teaching them to a model whose template lists none."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

from openllm.text.replies.formats import HERMES, CallFormat, to_json
from openllm.text.replies.reply import Tools
from openllm.text.templates.reshaping import Messages, with_system_text
from openllm_core.exceptions import UnsupportedError, ValidationError

Tool = Mapping[str, Any]
ToolChoice = str | Mapping[str, Any]

_NO_PARAMETERS = {"type": "object", "properties": {}}
_EXAMPLE = {"function": {"name": "the function's name", "arguments": {"a parameter": "its value"}}}


class ToolUse(NamedTuple):
    """Which tools a reply may call, and whether it must."""

    mode: Literal["none", "auto", "forced"]
    callable: Tools
    parallel: bool
    strict: frozenset[str] = frozenset()


NO_TOOL_USE = ToolUse("none", {}, parallel=True)


def plan_tool_use(tools: Sequence[Tool] | None, choice: ToolChoice | None, parallel: bool | None) -> ToolUse:
    use = _choose(read_tools(tools), choice, parallel=parallel is not False)
    strict = frozenset(tool["function"]["name"] for tool in tools or () if tool["function"].get("strict") is True)
    for name in sorted(strict):
        if use.callable.get(name, {}).get("type", "object") != "object":
            raise ValidationError(f"The parameters of the strict tool {name!r} must be an object.", param="tools")
    return use._replace(strict=strict.intersection(use.callable))


def _choose(schemas: Tools, choice: ToolChoice | None, *, parallel: bool) -> ToolUse:
    match choice:
        case "none":
            return ToolUse("none", {}, parallel)
        case None | "auto":
            return ToolUse("auto" if schemas else "none", schemas, parallel)
        case "required" if schemas:
            return ToolUse("forced", schemas, parallel)
        case "required":
            raise ValidationError("tool_choice is 'required', but there are no tools.", param="tool_choice")
        case {"function": {"name": str()}}:
            return ToolUse("forced", _select([choice], schemas), parallel=False)
        case {"allowed_tools": {"mode": "auto" | "required" as mode, "tools": [_, *_] as allowed}}:
            return ToolUse("auto" if mode == "auto" else "forced", _select(allowed, schemas), parallel)
    raise ValidationError(
        'tool_choice must be "auto", "none", "required" or {"type": "function", "function": {"name": ...}}.',
        param="tool_choice",
    )


def read_tools(tools: Sequence[Tool] | None) -> Tools:
    if not isinstance(tools, list | tuple | None):
        raise ValidationError("tools must be a list.", param="tools")
    schemas: dict[str, Mapping[str, Any]] = {}
    for tool in tools or ():
        name = _function_name(tool, param="tools")
        parameters = tool["function"].get("parameters") or _NO_PARAMETERS
        if name in schemas:
            raise ValidationError(f"Two tools are named {name!r}.", param="tools")
        if not isinstance(parameters, Mapping) or not isinstance(parameters.get("properties") or {}, Mapping):
            raise ValidationError(f"The parameters of tool {name!r} must be a JSON schema of an object.", param="tools")
        schemas[name] = _with_properties(parameters) if "properties" in parameters else parameters
    return schemas


def _with_properties(parameters: Mapping[str, Any]) -> Mapping[str, Any]:
    """Programs in Go write an empty object as null, and those in PHP as a list."""
    return {**parameters, "properties": parameters.get("properties") or {}}


def _function_name(tool: object, *, param: str) -> str:
    match tool:
        case {"type": kind} if kind != "function":
            raise UnsupportedError(f"Tools of type {kind!r} are not supported: use a function.", param=param)
        case {"function": {"name": str(name)}} if name:
            return name
    raise ValidationError('A tool must be {"type": "function", "function": {"name": ...}}.', param=param)


def _select(tools: Sequence[object], schemas: Tools) -> Tools:
    names = [_function_name(tool, param="tool_choice") for tool in tools]
    if unknown := [name for name in names if name not in schemas]:
        raise ValidationError(f"tool_choice names {unknown[0]!r}, which is not among the tools.", param="tool_choice")
    return {name: schemas[name] for name in names}


def with_all_fields(tools: Sequence[Tool]) -> list[Tool]:
    """OpenAI's API lets a tool leave out what some templates insist on."""
    functions = [{key: value for key, value in tool["function"].items() if value} for tool in tools]
    for function in functions:
        function["parameters"] = {"type": "object", **_with_properties(function.get("parameters", {}))}
    return [{"type": "function", "function": {"name": "", "description": "", **each}} for each in functions]


def teach_tools(messages: Messages, tools: Sequence[Tool], form: CallFormat) -> Messages:
    lines = ["You can call these functions:", *(to_json(tool["function"]) for tool in tools), ""]
    lines += [f"To call one, write its name and arguments {'as JSON between tags' if form is HERMES else 'like this'}:"]
    lines += [form.write([_EXAMPLE])]
    lines += ["Its result will come back between <tool_response> tags."] if form is HERMES else []
    return with_system_text(messages, "\n".join(lines))
