"""A request to OpenAI's /v1/responses."""

from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field, model_validator

from openllm.server.http.body import Body, Integer, Items, Refusals
from openllm.server.http.dialects.conversation import JsonObject
from openllm.server.http.dialects.translation import OneReplyRequest, Transcript, function_tool, only_types
from openllm.server.limits import MAX_LOGPROBS, MAX_MESSAGES, MAX_TOOLS
from openllm_core.exceptions import UnsupportedError


class TextPart(Body):
    type: Literal["input_text", "output_text", "reasoning_text"]
    text: str


class RefusalPart(Body):
    type: Literal["refusal"]
    text: str = Field(alias="refusal")


Part = Annotated[
    TextPart | RefusalPart,
    Field(discriminator="type"),
    only_types("input", "input_text", "output_text", "reasoning_text", "refusal"),
]


class MessageItem(Body):
    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: str | Items[Part]


class ReasoningItem(Body):
    type: Literal["reasoning"]
    content: Items[Part] = Field(default_factory=list)


class CallItem(Body):
    type: Literal["function_call"]
    call_id: str
    name: str
    arguments: str


class ResultItem(Body):
    type: Literal["function_call_output"]
    call_id: str | None = None
    output: str | Items[Part]


def _message_by_default(item: object) -> object:
    return {**item, "type": "message"} if isinstance(item, dict) and item.get("type") is None else item


InputItem = Annotated[
    MessageItem | ReasoningItem | CallItem | ResultItem,
    Field(discriminator="type"),
    only_types("input", "message", "reasoning", "function_call", "function_call_output"),
    BeforeValidator(_message_by_default),
]


class FunctionName(Body):
    type: Literal["function"]
    name: str


class FunctionTool(FunctionName):
    description: str | None = None
    parameters: JsonObject | None = None
    strict: bool | None = None


class AllowedTools(Body):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"]
    tools: Annotated[
        Items[Annotated[FunctionName, only_types("tool_choice", "function")]], Field(min_length=1, max_length=MAX_TOOLS)
    ]


NamedTools = Annotated[
    FunctionName | AllowedTools, Field(discriminator="type"), only_types("tool_choice", "function", "allowed_tools")
]


class SchemalessFormat(Body):
    type: Literal["text", "json_object"]


class SchemaFormat(Body):
    type: Literal["json_schema"]
    name: str = "response"
    json_schema: JsonObject = Field(alias="schema")
    description: str | None = None
    strict: bool | None = None


class TextOptions(Body):
    refused = (("verbosity", ("medium",)),)

    format: Annotated[SchemalessFormat | SchemaFormat, Field(discriminator="type")] | None = None

    def response_format(self) -> JsonObject | None:
        if isinstance(self.format, SchemaFormat):
            return {"type": "json_schema", "json_schema": {"schema": self.format.json_schema}}
        return {"type": "json_object"} if self.format and self.format.type == "json_object" else None


class ReasoningOptions(Body):
    refused: ClassVar[Refusals] = (("mode", ("standard",)), ("experimental", ({},)))

    effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = None
    """Given to the chat template, as `reasoning_effort` and `enable_thinking`."""
    context: Literal["auto", "current_turn", "all_turns"] = "auto"
    """Which of the input's reasoning goes to the chat template: all, unless this is `current_turn`."""


class CacheOptions(Body):
    refused = (("prewarm", (False,)),)


class ResponseRequest(OneReplyRequest):
    refused = (
        *OneReplyRequest.refused,
        ("background", (False,)),
        ("chat_template", ()),
        ("context_management", ([],)),
        ("moderation", ()),
        ("truncation", ("disabled",)),
    )

    input: str | Annotated[Items[InputItem], Field(min_length=1, max_length=MAX_MESSAGES)]
    instructions: str | None = None
    max_output_tokens: Annotated[Integer, Field(ge=1)] | None = None
    tools: Annotated[Items[Annotated[FunctionTool, only_types("tools", "function")]], Field(max_length=MAX_TOOLS)] = (
        Field(default_factory=list)
    )
    tool_choice: Literal["none", "auto", "required"] | NamedTools = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions = Field(default_factory=TextOptions)
    reasoning: ReasoningOptions = Field(default_factory=ReasoningOptions)
    include: Items[str] = Field(default_factory=list)
    """Only `message.output_text.logprobs` adds anything."""
    top_logprobs: Annotated[Integer, Field(ge=0, le=MAX_LOGPROBS)] = 0
    metadata: dict[str, str] = Field(default_factory=dict)
    prompt_cache_options: CacheOptions | None = None
    chat_template_kwargs: JsonObject = Field(default_factory=dict)

    @model_validator(mode="before")
    @classmethod
    def _refuse_state(cls, data: object) -> object:
        for name in ("previous_response_id", "conversation", "prompt"):
            if isinstance(data, dict) and data.get(name) is not None:
                message = f"{name} is not supported, since this server stores nothing: send all of it as input."
                raise UnsupportedError(message, param=name)
        return data

    def messages(self) -> list[JsonObject]:
        transcript = Transcript()
        if self.instructions:
            transcript.add_text("system", self.instructions)
        items = [MessageItem(role="user", content=self.input)] if isinstance(self.input, str) else self.input
        first_thought = _last_user_position(items) if self.reasoning.context == "current_turn" else 0
        for position, item in enumerate(items):
            if isinstance(item, MessageItem):
                transcript.add_text("system" if item.role == "developer" else item.role, _text_of(item.content))
            elif isinstance(item, CallItem):
                transcript.add_call(item.call_id, item.name, item.arguments)
            elif isinstance(item, ResultItem):
                transcript.add_result(item.call_id, _text_of(item.output))
            elif item.content and position >= first_thought:
                transcript.add_thought(_text_of(item.content))
        return transcript.messages()

    def options(self) -> dict[str, Any]:
        options = self.one_reply_options(self.text.response_format())
        if self.max_output_tokens:
            options["max_tokens"] = self.max_output_tokens
        if self.top_logprobs or "message.output_text.logprobs" in self.include:
            options["logprobs"] = self.top_logprobs
        return options

    def conversation_options(self) -> dict[str, Any]:
        effort = self.reasoning.effort
        thinking = {} if effort is None else {"reasoning_effort": effort, "enable_thinking": effort != "none"}
        return {
            "tools": [function_tool(tool.name, tool.description, tool.parameters) for tool in self.tools],
            "tool_choice": self._chat_tool_choice(),
            "parallel_tool_calls": self.parallel_tool_calls,
            "chat_template_kwargs": thinking | self.chat_template_kwargs,
        }

    def _chat_tool_choice(self) -> str | JsonObject:
        choice = self.tool_choice
        if isinstance(choice, AllowedTools):
            allowed = {"mode": choice.mode, "tools": [function_tool(tool.name) for tool in choice.tools]}
            return {"type": "allowed_tools", "allowed_tools": allowed}
        return choice if isinstance(choice, str) else function_tool(choice.name)


def _text_of(content: str | list[Part]) -> str:
    return content if isinstance(content, str) else "".join(part.text for part in content)


def _last_user_position(items: Sequence[InputItem]) -> int:
    asking = (position for position, item in enumerate(items) if isinstance(item, MessageItem) and item.role == "user")
    return max(asking, default=0)
