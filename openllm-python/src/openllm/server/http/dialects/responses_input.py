"""The input items of /v1/responses, and the conversation that they make."""

import json
from collections.abc import Iterable, Sequence
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import BeforeValidator, Field

from openllm.server.http.body import Body, ImageData, Items, only_types
from openllm.server.http.dialects.conversation import JsonObject
from openllm.server.http.dialects.responses_tools import (
    CUSTOM_PARAMETER,
    SEARCH,
    Namespace,
    Offer,
    Tools,
    function_name,
    offers_of,
)
from openllm.server.http.dialects.translation import Transcript
from openllm.server.images import Piece, SentImage, left_out

_TEXT_TYPES = ("input_text", "output_text", "reasoning_text", "summary_text", "refusal")


class TextPart(Body):
    type: Literal["input_text", "output_text", "reasoning_text", "summary_text"]
    text: str


class RefusalPart(Body):
    type: Literal["refusal"]
    text: str = Field(alias="refusal")


class ImagePart(Body):
    type: Literal["input_image"]
    image_url: ImageData = ""
    """A `data:` URL, or bare base64. Nothing is fetched, and a `file_id` is refused."""
    detail: str | None = None
    """It has no effect: the model's own processor decides the size."""


class FilePart(Body):
    type: Literal["input_file"]

    @property
    def text(self) -> str:
        return left_out("a file")


ThoughtPart = Annotated[TextPart | RefusalPart, Field(discriminator="type"), only_types("input", *_TEXT_TYPES)]
Part = Annotated[
    TextPart | RefusalPart | ImagePart, Field(discriminator="type"), only_types("input", *_TEXT_TYPES, "input_image")
]
ResultPart = Annotated[
    TextPart | RefusalPart | ImagePart | FilePart,
    Field(discriminator="type"),
    only_types("input", *_TEXT_TYPES, "input_image", left_out=("input_file",)),
]


class MessageItem(Body):
    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: str | Items[Part]

    def add_to(self, transcript: Transcript) -> None:
        transcript.add_content("system" if self.role == "developer" else self.role, *_pieces_of(self.content))


class ReasoningItem(Body):
    type: Literal["reasoning"]
    content: Items[ThoughtPart] = Field(default_factory=list)
    summary: Items[ThoughtPart] = Field(default_factory=list)
    """It stands in for missing `content`."""

    def add_to(self, transcript: Transcript) -> None:
        if thought := "".join(part.text for part in self.content or self.summary):
            transcript.add_thought(thought)


class CallItem(Body):
    type: Literal["function_call"]
    call_id: str
    name: str
    namespace: Namespace | None = None
    arguments: str

    def add_to(self, transcript: Transcript) -> None:
        transcript.add_call(self.call_id, function_name(self.name, self.namespace), self.arguments)


class CustomCallItem(Body):
    type: Literal["custom_tool_call"]
    call_id: str
    name: str
    namespace: Namespace | None = None
    input: str

    def add_to(self, transcript: Transcript) -> None:
        transcript.add_call(self.call_id, function_name(self.name, self.namespace), {CUSTOM_PARAMETER: self.input})


class ResultItem(Body):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str | None = None
    output: str | Items[ResultPart]

    def add_to(self, transcript: Transcript) -> None:
        transcript.add_result(self.call_id, *_pieces_of(self.output))


class SearchCallItem(Body):
    type: Literal["tool_search_call"]
    call_id: str = SEARCH
    arguments: Any = Field(default_factory=dict)

    def add_to(self, transcript: Transcript) -> None:
        transcript.add_call(self.call_id, SEARCH, json.dumps(self.arguments))


class SearchResultItem(Body):
    """Its tools are offered from then on."""

    type: Literal["tool_search_output"]
    call_id: str = SEARCH
    tools: Tools

    def add_to(self, transcript: Transcript) -> None:
        names = ", ".join(offer.function_name for offer in offers_of(self.tools))
        transcript.add_result(self.call_id, f"You can now call {names}." if names else "No tool was found.")


class MoreToolsItem(Body):
    type: Literal["additional_tools"]
    tools: Tools

    def add_to(self, transcript: Transcript) -> None:
        """Chat templates have one place for tools."""


def _message_by_default(item: object) -> object:
    return {**item, "type": "message"} if isinstance(item, dict) and item.get("type") is None else item


InputItem = Annotated[
    MessageItem
    | ReasoningItem
    | CallItem
    | CustomCallItem
    | ResultItem
    | SearchCallItem
    | SearchResultItem
    | MoreToolsItem,
    Field(discriminator="type"),
    only_types(
        "input",
        "message",
        "reasoning",
        "function_call",
        "function_call_output",
        "custom_tool_call",
        "custom_tool_call_output",
        "tool_search_call",
        "tool_search_output",
        "additional_tools",
    ),
    BeforeValidator(_message_by_default),
]


class History(NamedTuple):
    """What a later response inherits: not the instructions, nor the request's own tools."""

    messages: Sequence[JsonObject] = ()
    offers: Sequence[Offer] = ()
    """The tools that items have brought."""

    def extended(self, items: Iterable[InputItem]) -> "History":
        transcript, offers = Transcript(), {offer.function_name: offer for offer in self.offers}
        for item in items:
            item.add_to(transcript)
            if isinstance(item, SearchResultItem | MoreToolsItem):
                offers |= {offer.function_name: offer for offer in offers_of(item.tools)}
        return History([*self.messages, *transcript.messages()], [*offers.values()])

    def without_past_thoughts(self) -> "History":
        """Only those since the user last spoke stay."""
        start = max((place for place, message in enumerate(self.messages) if message["role"] == "user"), default=0)
        past = [
            {key: value for key, value in message.items() if key != "reasoning_content"}
            for message in self.messages[:start]
        ]
        return self._replace(messages=[*past, *self.messages[start:]])


def _pieces_of(content: str | Sequence[ResultPart]) -> list[Piece]:
    if isinstance(content, str):
        return [content]
    return [SentImage(part.image_url) if isinstance(part, ImagePart) else part.text for part in content]
