"""A request to Anthropic's /v1/messages."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from openllm.server.http.body import Body, Integer, Items, Refusals, only_types
from openllm.server.http.dialects.anthropic_blocks import (
    MessageParam,
    TextParam,
    Tool,
    ToolChangeParam,
    ToolParam,
    TurnConfig,
)
from openllm.server.http.dialects.conversation import JsonObject
from openllm.server.http.dialects.sampling import NO_LIMIT, schema_format
from openllm.server.http.dialects.translation import OneReplyRequest, Transcript, function_tool
from openllm.server.limits import MAX_MESSAGES, MAX_TOOLS
from openllm_core.exceptions import ValidationError

_BILLING_HEADER = "x-anthropic-billing-header:"
"""Claude Code begins its system text with a block for Anthropic's accounts. It varies, and so would spoil the cache."""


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
    display: Literal["summarized", "omitted", "updates", "titles"] = "summarized"
    """Only `summarized` shows it, and then in full."""


class OutputFormat(Body):
    type: Literal["json_schema"]
    json_schema: JsonObject = Field(alias="schema")


class OutputConfig(TurnConfig):
    format: OutputFormat | None = None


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
    tools: Annotated[Items[Tool], Field(max_length=MAX_TOOLS)] = Field(default_factory=list)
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
            transcript.add_content("system", system)
        for message in self.messages:
            message.add_to(transcript)
        last = transcript.turns[-1]
        return transcript.messages(), {
            "tools": [tool.chat_tool() for tool in self._offered_tools() if self.tool_choice.type != "none"],
            "continue_final_message": last.role == "assistant" and not last.calls,
            "chat_template_kwargs": self._thinking_variables() | self.chat_template_kwargs,
        }

    def _offered_tools(self) -> list[ToolParam]:
        """Chat templates have one place for tools, so it holds those that stand at the conversation's end."""
        blocks = (block for message in self.messages for block in message.content)
        changes = [block for block in blocks if isinstance(block, ToolChangeParam)]
        defined = {
            change.tool.name: change.tool.definition for change in changes if change.tool.type == "tool_definition"
        }
        is_offered = {change.tool.name: change.type == "tool_addition" for change in changes}
        tools = [*(tool for tool in self.tools if tool.name not in defined), *defined.values()]
        return [tool for tool in tools if is_offered.get(tool.name, True)]

    def _system_text(self) -> str:
        texts = [self.system] if isinstance(self.system, str) else [block.text for block in self.system]
        return "".join(text.partition("\n")[2] if text.startswith(_BILLING_HEADER) else text for text in texts)

    def _thinking_variables(self) -> JsonObject:
        configs = [*(message.output_config for message in reversed(self.messages)), self.output_config]
        variables = {
            "enable_thinking": self.thinking.type != "disabled",
            "thinking_budget": self.thinking.budget_tokens,
            "reasoning_effort": next((config.effort for config in configs if config.effort), None),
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
