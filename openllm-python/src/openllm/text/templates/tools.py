"""A request's tools: checking them, the schema that forces a call, and teaching them to a model that knows none."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

from openllm.text.replies.reply import Tools
from openllm.text.replies.tool_formats import CALL, END_CALL
from openllm.text.templates.messages import Message, with_system_text
from openllm_core.exceptions import UnsupportedError, ValidationError
from openllm_core.json_schemas import closed, moved

Tool = Mapping[str, Any]
ToolChoice = str | Mapping[str, Any]

_INSTRUCTIONS = f"""\
You can call these functions:
%s

To call one, write its name and arguments as JSON between tags:
{CALL}
{{"name": "the function's name", "arguments": {{"a parameter": "its value"}}}}
{END_CALL}
Its result will come back between <tool_response> tags."""


class ToolUse(NamedTuple):
    """Which tools a reply may call, and whether it must."""

    mode: Literal["none", "auto", "forced"]
    callable: Tools
    parallel: bool


NO_TOOL_USE = ToolUse("none", {}, parallel=True)


def plan_tool_use(tools: Sequence[Tool] | None, choice: ToolChoice | None, parallel: bool | None) -> ToolUse:
    schemas = read_tools(tools)
    parallel = parallel is not False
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
        parameters = tool["function"].get("parameters") or {"type": "object", "properties": {}}
        if name in schemas:
            raise ValidationError(f"Two tools are named {name!r}.", param="tools")
        if not isinstance(parameters, Mapping) or not isinstance(parameters.get("properties", {}), Mapping):
            raise ValidationError(f"The parameters of tool {name!r} must be a JSON schema of an object.", param="tools")
        schemas[name] = parameters
    return schemas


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


def calls_schema(use: ToolUse, *, or_answer: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """The JSON schema of a reply that is a call, or an array of them if they may be parallel."""
    definitions = {}
    calls = []
    for number, (name, parameters) in enumerate(use.callable.items()):
        place = f"#/$defs/tool{number}"
        definitions[f"tool{number}"] = moved(closed({"type": "object", **parameters}), place)
        properties = {"name": {"const": name}, "arguments": {"$ref": place}}
        calls.append(closed({"type": "object", "properties": properties, "required": [*properties]}))
    schema = {"type": "array", "items": {"anyOf": calls}, "minItems": 1} if use.parallel else {"anyOf": calls}
    if or_answer is not None:
        definitions["answer"] = moved(or_answer, "#/$defs/answer")
        schema = {"anyOf": [schema, {"$ref": "#/$defs/answer"}]}
    return {**schema, "$defs": definitions}


def spell_out_tools(messages: Sequence[Message], tools: Sequence[Tool]) -> list[Message]:
    """The conversation in plain system, user and assistant text, with calls written as Hermes writes them."""
    plain: list[Message] = []
    for before, message in zip([{}, *messages], messages, strict=False):
        if message["role"] == "tool":
            result = f"<tool_response>\n{message['content']}\n</tool_response>"
            if before.get("role") == "tool":
                result = f"{plain.pop()['content']}\n{result}"
            plain.append({"role": "user", "content": result})
        elif "tool_calls" in message:
            calls = [f"{CALL}\n{_to_json(call['function'])}\n{END_CALL}" for call in message["tool_calls"]]
            plain.append({"role": message["role"], "content": "\n".join(filter(None, [message["content"], *calls]))})
        else:
            plain.append(message)
    if not tools:
        return plain
    return with_system_text(plain, _INSTRUCTIONS % "\n".join(_to_json(tool["function"]) for tool in tools))


def _to_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
