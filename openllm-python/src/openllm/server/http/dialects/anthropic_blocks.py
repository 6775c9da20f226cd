"""The messages of a request to Anthropic's /v1/messages: their blocks, and the tools that those may bring."""

import base64
import contextlib
import json
from collections.abc import Sequence
from typing import Annotated, Literal

from pydantic import Field

from openllm.server.http.body import Body, ImageData, Items, only_types
from openllm.server.http.dialects.conversation import JsonObject
from openllm.server.http.dialects.translation import Transcript, function_tool
from openllm.server.images import Piece, SentImage, left_out
from openllm_core.exceptions import ValidationError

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


class ImageSource(Body):
    type: str = "base64"
    """A `url` must be a `data:` URL, and a `file` is refused."""
    media_type: str | None = None
    """It has no effect: the data tells its own format."""
    data: ImageData = ""
    url: ImageData = ""


class ImageParam(Body):
    type: Literal["image"]
    source: ImageSource


class DocumentParam(Body):
    type: Literal["document"]

    @property
    def text(self) -> str:
        return left_out("a file")


ResultPart = Annotated[
    TextParam | ImageParam | ToolReferenceParam | DocumentParam,
    Field(discriminator="type"),
    only_types("tool_result", "text", "image", "tool_reference", left_out=("document",)),
]


class ToolResultParam(Body):
    type: Literal["tool_result"]
    tool_use_id: str
    content: str | Items[ResultPart] = ""
    is_error: bool = False
    status: Literal["completed", "failed"] = "completed"

    def pieces(self) -> list[Piece]:
        """Chat templates have no place for a failure but the text."""
        return ["Error: " if self.is_error or self.status == "failed" else "", *_pieces_of(self.content)]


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


Tool = Annotated[ToolParam, only_types("tools", "custom")]


class NamedTool(Body):
    type: Literal["tool_reference"]
    name: str


class DefinedTool(Body):
    type: Literal["tool_definition"]
    definition: Tool

    @property
    def name(self) -> str:
        return self.definition.name


class ToolChangeParam(Body):
    """Claude Code sends one when an MCP server connects late."""

    type: Literal["tool_addition", "tool_removal"]
    tool: Annotated[
        NamedTool | DefinedTool, Field(discriminator="type"), only_types("tool", "tool_reference", "tool_definition")
    ]

    @property
    def text(self) -> str:
        return f"\nYou can {'now' if self.type == 'tool_addition' else 'no longer'} call {self.tool.name}.\n"


BlockParam = Annotated[
    TextParam | ImageParam | ThinkingParam | ToolUseParam | ToolResultParam | ToolChangeParam,
    Field(discriminator="type"),
    only_types(
        "messages",
        "text",
        "image",
        "thinking",
        "redacted_thinking",
        "tool_use",
        "tool_result",
        "tool_addition",
        "tool_removal",
    ),
]


class TurnConfig(Body):
    effort: Literal["low", "medium", "high", "xhigh", "max"] | None = None
    """Given to the chat template, as `reasoning_effort`. The last one in the request holds."""


class MessageParam(Body):
    role: Literal["user", "assistant", "system"]
    content: str | Items[BlockParam]
    output_config: TurnConfig = Field(default_factory=TurnConfig)

    def add_to(self, transcript: Transcript) -> None:
        blocks = [] if isinstance(self.content, str) else self.content
        for block in blocks:
            match self.role, block:
                case _, TextParam() | ImageParam() | ToolChangeParam():
                    pass
                case "assistant", ThinkingParam() as thinking:
                    transcript.add_thought(thinking.thought())
                case "assistant", ToolUseParam() as call:
                    transcript.add_call(call.id, call.name, call.input)
                case "user", ToolResultParam() as result:
                    transcript.add_result(result.tool_use_id, *result.pieces())
                case _:
                    message = f"A {block.type} block cannot stand in a message whose role is {self.role}."
                    raise ValidationError(message, param="messages")
        # Text comes last, so that nothing parts results from their calls.
        if any(pieces := _pieces_of(self.content)) or not any(isinstance(block, ToolResultParam) for block in blocks):
            transcript.add_content(self.role, *pieces)


def _pieces_of(content: str | Sequence[BlockParam | ResultPart]) -> list[Piece]:
    if isinstance(content, str):
        return [content]
    return [
        SentImage(block.source.data or block.source.url) if isinstance(block, ImageParam) else block.text
        for block in content
        if not isinstance(block, ThinkingParam | ToolUseParam | ToolResultParam)
    ]
