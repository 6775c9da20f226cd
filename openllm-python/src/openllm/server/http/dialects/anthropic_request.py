"""A request to Anthropic's /v1/messages."""

import base64
import contextlib
import json
from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from openllm.server.http.body import Body, Integer, Items, Refusals
from openllm.server.http.dialects.conversation import JsonObject
from openllm.server.http.dialects.sampling import NO_LIMIT, schema_format
from openllm.server.http.dialects.translation import UNREADABLE, OneReplyRequest, Transcript, function_tool, only_types
from openllm.server.limits import MAX_MESSAGES, MAX_TOOLS
from openllm_core.exceptions import ValidationError

_BILLING_HEADER = "x-anthropic-billing-header:"
"""Claude Code begins its system text with a block for Anthropic's accounts. It varies, and so would spoil the cache."""
_HIDDEN = "hidden:"


def signature_of(hidden_thought: str) -> str:
    """Nothing checks it, but a client may drop thinking that has none. A thought that is not shown comes back in it."""
    return _HIDDEN + base64.b64encode(hidden_thought.encode()).decode() if hidden_thought else "unsigned"


class TextParam(Body):
    type: Literal["text"]
    text: str


class ThinkingParam(Body):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""
    signature: str = ""

    def thought(self) -> str:
        if not self.thinking and self.signature.startswith(_HIDDEN):
            with contextlib.suppress(ValueError):
                return base64.b64decode(self.signature.removeprefix(_HIDDEN)).decode()
        return self.thinking


class ToolUseParam(Body):
    type: Literal["tool_use"]
    id: str
    name: str
    input: JsonObject


class ToolReferenceParam(Body):
    """A tool that a search has found. It is offered already, since none is deferred here."""

    type: Literal["tool_reference"]
    tool_name: str

    @property
    def text(self) -> str:
        return f"You can now call {self.tool_name}.\n"


class UnreadableParam(Body):
    type: Literal["image", "document"]

    @property
    def text(self) -> str:
        return UNREADABLE


ResultPart = Annotated[
    TextParam | ToolReferenceParam | UnreadableParam,
    Field(discriminator="type"),
    only_types("tool_result", "text", "tool_reference", left_out=("image", "document")),
]


class ToolResultParam(Body):
    type: Literal["tool_result"]
    tool_use_id: str
    content: str | Items[ResultPart] = ""
    is_error: bool = False
    status: Literal["completed", "failed"] = "completed"

    def text(self) -> str:
        """Chat templates have no place for a failure but the text."""
        text = self.content if isinstance(self.content, str) else "".join(part.text for part in self.content)
        return f"Error: {text}" if self.is_error or self.status == "failed" else text


BlockParam = Annotated[
    TextParam | ThinkingParam | ToolUseParam | ToolResultParam,
    Field(discriminator="type"),
    only_types("messages", "text", "thinking", "redacted_thinking", "tool_use", "tool_result"),
]


class MessageParam(Body):
    role: Literal["user", "assistant", "system"]
    content: str | Items[BlockParam]

    def add_to(self, transcript: Transcript) -> None:
        blocks = [] if isinstance(self.content, str) else self.content
        for block in blocks:
            match self.role, block:
                case _, TextParam():
                    pass
                case "assistant", ThinkingParam() as thinking:
                    transcript.add_thought(thinking.thought())
                case "assistant", ToolUseParam() as call:
                    transcript.add_call(call.id, call.name, call.input)
                case "user", ToolResultParam() as result:
                    transcript.add_result(result.tool_use_id, result.text())
                case _:
                    message = f"A {block.type} block cannot stand in a message whose role is {self.role}."
                    raise ValidationError(message, param="messages")
        # Text comes last, so that nothing parts results from their calls.
        if (text := _text_of(self.content)) or not any(isinstance(block, ToolResultParam) for block in blocks):
            transcript.add_text(self.role, text)


class ToolParam(Body):
    name: str
    description: str | None = None
    input_schema: JsonObject
    input_examples: Items[JsonObject] = Field(default_factory=list)
    """The model reads them after the description."""
    strict: bool | None = None

    def chat_tool(self) -> JsonObject:
        examples = [f"Example input: {json.dumps(example, ensure_ascii=False)}" for example in self.input_examples]
        description = "\n".join(filter(None, [self.description, *examples]))
        return function_tool(self.name, description or None, self.input_schema, self.strict)


class ToolChoiceParam(Body):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool = False

    def options(self) -> dict[str, Any]:
        return {"tool_choice": self._chat_tool_choice(), "parallel_tool_calls": not self.disable_parallel_tool_use}

    def _chat_tool_choice(self) -> str | JsonObject:
        if self.type != "tool":
            return "required" if self.type == "any" else self.type
        if not self.name:
            raise ValidationError("tool_choice.name must say which tool is to be called.", param="tool_choice.name")
        return function_tool(self.name)


class ThinkingConfig(Body):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"] = "disabled"
    """Given to the chat template, as `enable_thinking`."""
    budget_tokens: Annotated[Integer, Field(ge=0)] | None = None
    """Given to the chat template, as `thinking_budget`."""
    display: Literal["summarized", "omitted"] = "summarized"


class OutputFormat(Body):
    type: Literal["json_schema"]
    json_schema: JsonObject = Field(alias="schema")


class OutputConfig(Body):
    format: OutputFormat | None = None
    effort: Literal["low", "medium", "high", "xhigh", "max"] | None = None
    """Given to the chat template, as `reasoning_effort`."""


class MessagesPrompt(Body):
    """What decides the tokens that the model reads."""

    refused: ClassVar[Refusals] = (
        ("chat_template", ()),
        ("compaction", ()),
        ("container", ()),
        ("mcp_servers", ([],)),
        ("resumption", ()),
        ("thread", ()),
    )

    model: str | None = None
    messages: Annotated[Items[MessageParam], Field(min_length=1, max_length=MAX_MESSAGES)]
    system: str | Items[Annotated[TextParam, only_types("system", "text")]] = ""
    tools: Annotated[Items[Annotated[ToolParam, only_types("tools", "custom")]], Field(max_length=MAX_TOOLS)] = Field(
        default_factory=list
    )
    tool_choice: ToolChoiceParam = Field(default_factory=ToolChoiceParam)
    thinking: ThinkingConfig = Field(default_factory=ThinkingConfig)
    output_config: OutputConfig = Field(default_factory=OutputConfig)
    output_format: OutputFormat | None = None
    """The older place of `output_config.format`."""
    chat_template_kwargs: JsonObject = Field(default_factory=dict)

    def asked_format(self) -> JsonObject | None:
        asked = self.output_config.format or self.output_format
        return None if asked is None else schema_format(asked.json_schema)

    def conversation(self) -> tuple[list[JsonObject], dict[str, Any]]:
        """The messages, and the options that go with them into the chat template."""
        transcript = Transcript()
        if system := self._system_text():
            transcript.add_text("system", system)
        for message in self.messages:
            message.add_to(transcript)
        last = transcript.turns[-1]
        return transcript.messages(), {
            "tools": [tool.chat_tool() for tool in self.tools if self.tool_choice.type != "none"],
            "continue_final_message": last.role == "assistant" and not last.calls,
            "chat_template_kwargs": self._thinking_variables() | self.chat_template_kwargs,
        }

    def _system_text(self) -> str:
        texts = [self.system] if isinstance(self.system, str) else [block.text for block in self.system]
        return "".join(text.partition("\n")[2] if text.startswith(_BILLING_HEADER) else text for text in texts)

    def _thinking_variables(self) -> JsonObject:
        variables = {
            "enable_thinking": self.thinking.type != "disabled",
            "thinking_budget": self.thinking.budget_tokens,
            "reasoning_effort": self.output_config.effort,
        }
        return {name: value for name, value in variables.items() if value is not None}


class MessagesRequest(OneReplyRequest, MessagesPrompt):
    refused = (*OneReplyRequest.refused, *MessagesPrompt.refused)

    max_tokens: Annotated[Integer, Field(ge=NO_LIMIT)] | None = None
    """A reply that fills the context ends sooner. With 0, the prompt is only read into the prefix cache."""
    stop_sequences: Items[str] | None = None

    @property
    def limit(self) -> int | None:
        return self.n_predict if self.max_tokens is None else self.max_tokens

    def options(self) -> dict[str, Any]:
        options = self.one_reply_options(self.asked_format())
        if self.max_tokens == 0:
            options["max_tokens"] = 1  # The prompt is read by the step that makes one token, which is dropped.
        if self.stop_sequences:
            options["stop"] = self.stop_sequences
        return options


def _text_of(content: str | Sequence[BlockParam]) -> str:
    if isinstance(content, str):
        return content
    return "".join(block.text for block in content if isinstance(block, TextParam))
