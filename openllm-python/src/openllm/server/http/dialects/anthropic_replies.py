"""The shapes of what Anthropic's routes send. They are plain dicts when they run, and schemas in /docs.json."""

from typing import Any, Literal

from typing_extensions import TypedDict

StopReason = Literal["end_turn", "max_tokens", "stop_sequence", "tool_use", "model_context_window_exceeded"]


class TextBlock(TypedDict):
    type: Literal["text"]
    text: str


class ThinkingBlock(TypedDict):
    type: Literal["thinking"]
    thinking: str
    signature: str


class ToolUseBlock(TypedDict):
    type: Literal["tool_use"]
    id: str
    name: str
    input: dict[str, Any]


ContentBlock = TextBlock | ThinkingBlock | ToolUseBlock


class ThinkingTokens(TypedDict):
    thinking_tokens: int


class MessageUsage(TypedDict):
    input_tokens: int
    """Those that did not come from the prefix cache."""
    cache_read_input_tokens: int
    cache_creation_input_tokens: int
    output_tokens: int
    output_tokens_details: ThinkingTokens


class Stop(TypedDict):
    stop_reason: StopReason | None
    stop_sequence: str | None


class AnthropicMessage(Stop):
    id: str
    type: Literal["message"]
    role: Literal["assistant"]
    model: str
    content: list[ContentBlock]
    usage: MessageUsage


class TokenCount(TypedDict):
    input_tokens: int


class AnthropicError(TypedDict):
    type: str
    message: str


class AnthropicErrorReply(TypedDict):
    type: Literal["error"]
    error: AnthropicError


class EventFields(TypedDict, total=False):
    message: AnthropicMessage
    index: int
    content_block: ContentBlock
    delta: dict[str, str] | Stop
    usage: MessageUsage
    error: AnthropicError


class MessageEvent(EventFields):
    """Which fields it has depends on its `type`, as at Anthropic."""

    type: str
