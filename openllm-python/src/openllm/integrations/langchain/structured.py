"""`with_structured_output`: what to ask of the model, and how to read its reply."""

from operator import itemgetter
from typing import Any, Literal, get_args

from langchain_core.exceptions import OutputParserException
from langchain_core.language_models import LanguageModelInput
from langchain_core.messages import AIMessage
from langchain_core.output_parsers import (
    BaseCumulativeTransformOutputParser,
    JsonOutputKeyToolsParser,
    JsonOutputParser,
    PydanticOutputParser,
    PydanticToolsParser,
)
from langchain_core.outputs import ChatGeneration, Generation
from langchain_core.runnables import Runnable, RunnableMap, RunnablePassthrough
from langchain_core.utils.function_calling import convert_to_json_schema, convert_to_openai_tool
from langchain_core.utils.pydantic import is_basemodel_subclass
from pydantic import BaseModel

from openllm.integrations.endpoint import Options
from openllm.integrations.fields import json_schema_format
from openllm_core.exceptions import ValidationError

Schema = dict[str, Any] | type
Method = Literal["function_calling", "json_schema", "json_mode"]
Parser = BaseCumulativeTransformOutputParser[Any]


def plan_structure(schema: Schema | None, method: Method) -> tuple[Options, Parser]:
    """The keywords of each call, and the parser of its reply."""
    if method not in get_args(Method):
        raise ValidationError(f"method must be one of {', '.join(get_args(Method))}, not {method!r}.", param="method")
    if schema is None:
        if method != "json_mode":
            raise ValidationError(f"{method} needs a schema. For any object, use json_mode.", param="schema")
        return {"response_format": {"type": "json_object"}}, JsonOutputParser()
    request, parser = _as_call(schema) if method == "function_calling" else _as_text(schema)
    return {**request, "ls_structured_output_format": {"kwargs": {"method": method}, "schema": schema}}, parser


def _as_call(schema: Schema) -> tuple[Options, Parser]:
    if isinstance(schema, dict) and _is_json_schema(schema):
        if schema.get("type", "object") != "object":
            raise ValidationError("A call's arguments are an object: use method='json_schema'.", param="schema")
        function = {"name": schema.get("title", "reply"), "parameters": schema}
    else:
        function = convert_to_openai_tool(schema)["function"]
    request = {
        "tools": [{"type": "function", "function": function}],
        "tool_choice": {"type": "function", "function": {"name": function["name"]}},
    }
    if isinstance(schema, type) and is_basemodel_subclass(schema):
        return request, PydanticToolsParser(tools=[schema], first_tool_only=True)
    return request, JsonOutputKeyToolsParser(key_name=function["name"], first_tool_only=True)


def _as_text(schema: Schema) -> tuple[Options, Parser]:
    # LangChain's conversion is the last resort, since it inlines references and so loses a recursive one.
    if isinstance(schema, dict) and _is_json_schema(schema):
        json_schema = schema
    elif isinstance(schema, type) and issubclass(schema, BaseModel):
        json_schema = schema.model_json_schema()
    else:
        json_schema = convert_to_json_schema(schema)
    request = {"response_format": json_schema_format(json_schema)}
    if isinstance(schema, type) and is_basemodel_subclass(schema):
        return request, PydanticOutputParser(pydantic_object=schema)
    return request, JsonOutputParser()


def _is_json_schema(schema: dict[str, Any]) -> bool:
    """LangChain also takes a tool's description, in the shape of OpenAI, Anthropic or Bedrock."""
    return not schema.keys() & {"function", "parameters", "input_schema", "toolSpec"}


class _WholeReplyParser(BaseCumulativeTransformOutputParser[Any]):
    """LangChain's parsers close JSON that a limit has cut, and would pass half an answer off as a whole one."""

    parser: Parser

    def parse_result(self, result: list[Generation], *, partial: bool = False) -> Any:
        first = result[0]
        reason = first.message.response_metadata.get("finish_reason") if isinstance(first, ChatGeneration) else None
        if reason == "length":
            raise OutputParserException("The reply was cut before its end: raise max_tokens.", llm_output=first.text)
        return self.parser.parse_result(result, partial=partial and reason is None)

    def parse(self, text: str) -> Any:
        return self.parser.parse(text)


def with_parser(
    model: Runnable[LanguageModelInput, AIMessage], parser: Parser, include_raw: bool
) -> Runnable[LanguageModelInput, Any]:
    whole = _WholeReplyParser(parser=parser)
    if not include_raw:
        return model | whole
    parsed = RunnablePassthrough.assign(parsed=itemgetter("raw") | whole, parsing_error=lambda _: None)
    failed = RunnablePassthrough.assign(parsed=lambda _: None)
    return RunnableMap(raw=model) | parsed.with_fallbacks([failed], exception_key="parsing_error")
