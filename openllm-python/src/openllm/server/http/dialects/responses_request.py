"""A request to OpenAI's /v1/responses."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, model_validator

from openllm.server.http.body import Body, Integer, Items, Refusals
from openllm.server.http.dialects.conversation import JsonObject
from openllm.server.http.dialects.responses_input import History, InputItem, MessageItem
from openllm.server.http.dialects.responses_tools import NamedTools, Offer, Tools, offers_of
from openllm.server.http.dialects.sampling import Limit, schema_format
from openllm.server.http.dialects.translation import Effort, OneReplyRequest, Verbosity, template_variables
from openllm.server.limits import MAX_LOGPROBS, MAX_MESSAGES
from openllm_core.exceptions import UnsupportedError


class SchemalessFormat(Body):
    type: Literal["text", "json_object"]


class SchemaFormat(Body):
    type: Literal["json_schema"]
    name: str = "response"
    json_schema: JsonObject = Field(alias="schema")
    description: str | None = None
    strict: bool | None = None


class TextOptions(Body):
    verbosity: Verbosity | None = None
    """Given to the chat template."""
    format: Annotated[SchemalessFormat | SchemaFormat, Field(discriminator="type")] | None = None

    def response_format(self) -> JsonObject | None:
        if isinstance(self.format, SchemaFormat):
            return schema_format(self.format.json_schema)
        return {"type": "json_object"} if self.format and self.format.type == "json_object" else None


class ReasoningOptions(Body):
    refused: ClassVar[Refusals] = (("mode", ("standard",)), ("experimental", ({},)))

    effort: Effort | None = None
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
    previous_response_id: str | None = None
    store: bool = True
    """Whether to keep the conversation in memory, for `previous_response_id`."""
    max_output_tokens: Limit | None = None
    """A reply that fills the context ends sooner. -1 is no limit."""
    tools: Tools = Field(default_factory=list)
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
        for name in ("conversation", "prompt"):
            if isinstance(data, dict) and data.get(name) is not None:
                message = f"{name} is not supported: send all of it as input, or use previous_response_id."
                raise UnsupportedError(message, param=name)
        return data

    @property
    def limit(self) -> int | None:
        return self.max_output_tokens or self.n_predict

    def history(self, earlier: History) -> History:
        items = [MessageItem(role="user", content=self.input)] if isinstance(self.input, str) else self.input
        history = earlier.extended(items)
        return history.without_past_thoughts() if self.reasoning.context == "current_turn" else history

    def messages(self, history: History) -> list[JsonObject]:
        instructions = [{"role": "system", "content": self.instructions}] if self.instructions else []
        return [*instructions, *history.messages]

    def offers(self, history: History) -> list[Offer]:
        own = offers_of(self.tools)
        taken = {offer.function_name for offer in own}
        return [*own, *(offer for offer in history.offers if offer.function_name not in taken)]

    def options(self) -> dict[str, Any]:
        options = self.one_reply_options(self.text.response_format())
        if self.top_logprobs or "message.output_text.logprobs" in self.include:
            options["logprobs"] = self.top_logprobs
        return options

    def conversation_options(self, offers: list[Offer]) -> dict[str, Any]:
        variables = template_variables(self.reasoning.effort, self.text.verbosity)
        return {
            "tools": [offer.chat_tool() for offer in offers],
            "tool_choice": self.tool_choice if isinstance(self.tool_choice, str) else self.tool_choice.chat_tool(),
            "parallel_tool_calls": self.parallel_tool_calls,
            "chat_template_kwargs": variables | self.chat_template_kwargs,
        }
