"""The part of a request that goes into the chat template, in OpenAI's shape. The library checks it in depth."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from openllm.server.http.body import Body, Items, Refusals
from openllm.server.limits import MAX_MESSAGES

JsonObject = dict[str, Any]


class Message(Body):
    refused = (("audio", ()), ("function_call", ()))

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Items[JsonObject] | None = None
    """Text, or parts of type `text`."""
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: Items[JsonObject] | None = None
    tool_call_id: str | None = None


class ConversationBody(Body):
    refused: ClassVar[Refusals] = (("chat_template", ()), ("documents", ([],)))

    messages: Annotated[Items[Message], Field(min_length=1, max_length=MAX_MESSAGES)]
    tools: Items[JsonObject] | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    chat_template_kwargs: JsonObject | None = None

    def message_dicts(self) -> list[JsonObject]:
        return [message.model_dump(exclude_none=True) for message in self.messages]

    def conversation_options(self) -> dict[str, Any]:
        return self.given("tools", "add_generation_prompt", "continue_final_message", "chat_template_kwargs")
