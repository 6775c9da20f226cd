"""The part of a request that goes into the chat template, in OpenAI's shape. The library checks it in depth."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field
from pydantic.json_schema import SkipJsonSchema

from openllm.server.http.body import Body, ImageData, Items, Refusals, only_types
from openllm.server.images import Piece, SentImage
from openllm.server.limits import MAX_MESSAGES
from openllm.text.templates.content import content_of

JsonObject = dict[str, Any]


class TextContent(Body):
    type: Literal["text"]
    text: str

    @property
    def piece(self) -> Piece:
        return self.text


class RefusalContent(Body):
    type: Literal["refusal"]
    refusal: str

    @property
    def piece(self) -> Piece:
        return self.refusal


class ImageUrl(Body):
    url: ImageData = ""
    """A `data:` URL, or bare base64. Nothing is fetched."""
    detail: str | None = None
    """It has no effect: the model's own processor decides the size."""


class ImageUrlContent(Body):
    type: Literal["image_url"]
    image_url: ImageUrl | ImageData = ""

    @property
    def piece(self) -> Piece:
        return SentImage(self.image_url if isinstance(self.image_url, str) else self.image_url.url)


class ImageContent(Body):
    """transformers' form, with the data in one of these fields. Its `path` is refused."""

    type: Literal["image"]
    image: ImageData | SkipJsonSchema[bytes] = ""
    url: ImageData = ""
    base64: ImageData = ""

    @property
    def piece(self) -> Piece:
        return SentImage(self.image or self.url or self.base64)


ContentPart = Annotated[
    TextContent | RefusalContent | ImageUrlContent | ImageContent,
    Field(discriminator="type"),
    only_types("messages", "text", "image_url", left_out=("refusal", "image")),
]


class Message(Body):
    refused = (("audio", ()), ("function_call", ()))

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Items[ContentPart] | None = None
    images: Items[ImageData] | None = None
    """As Ollama has them. They come before the content."""
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: Items[JsonObject] | None = None
    tool_call_id: str | None = None

    def as_dict(self) -> JsonObject:
        if not (self.images or isinstance(self.content, list)):
            return self.model_dump(exclude_none=True)
        pieces = [part.piece for part in self.content] if isinstance(self.content, list) else [self.content or ""]
        content = content_of([*map(SentImage, self.images or ()), *pieces])
        return self.model_dump(exclude_none=True, exclude={"content", "images"}) | {"content": content}


class ConversationBody(Body):
    refused: ClassVar[Refusals] = (("chat_template", ()), ("documents", ([],)))

    messages: Annotated[Items[Message], Field(min_length=1, max_length=MAX_MESSAGES)]
    tools: Items[JsonObject] | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    chat_template_kwargs: JsonObject | None = None

    def message_dicts(self) -> list[JsonObject]:
        return [message.as_dict() for message in self.messages]

    def conversation_options(self) -> dict[str, Any]:
        return self.given("tools", "add_generation_prompt", "continue_final_message", "chat_template_kwargs")
