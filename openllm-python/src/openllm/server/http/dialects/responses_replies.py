"""The shapes of /v1/responses' replies and events. They are plain dicts when they run, and schemas in /docs.json."""

from typing import Any, Literal, NotRequired

from typing_extensions import TypedDict

from openllm.server.errors import Error
from openllm.server.http.dialects.chat_replies import TokenLogprob

ItemStatus = Literal["in_progress", "completed", "incomplete"]


class OutputText(TypedDict):
    type: Literal["output_text"]
    text: str
    annotations: list[Any]
    logprobs: list[TokenLogprob]


class ReasoningText(TypedDict):
    type: Literal["reasoning_text"]
    text: str


class ItemHead(TypedDict):
    id: str
    status: ItemStatus


class OutputMessage(ItemHead):
    type: Literal["message"]
    role: Literal["assistant"]
    content: list[OutputText]


class OutputReasoning(ItemHead):
    type: Literal["reasoning"]
    summary: list[Any]
    content: list[ReasoningText]


class CallHead(ItemHead):
    call_id: str
    name: str
    namespace: NotRequired[str]


class OutputCall(CallHead):
    type: Literal["function_call"]
    arguments: str


class OutputCustomCall(CallHead):
    type: Literal["custom_tool_call"]
    input: str


class OutputSearchCall(ItemHead):
    type: Literal["tool_search_call"]
    call_id: str
    execution: Literal["client"]
    arguments: dict[str, Any]


OutputItem = OutputMessage | OutputReasoning | OutputCall | OutputCustomCall | OutputSearchCall


class InputTokensDetails(TypedDict):
    cached_tokens: int
    cache_write_tokens: int


class OutputTokensDetails(TypedDict):
    reasoning_tokens: int


class ResponseUsage(TypedDict):
    input_tokens: int
    input_tokens_details: InputTokensDetails
    output_tokens: int
    output_tokens_details: OutputTokensDetails
    total_tokens: int


class IncompleteDetails(TypedDict):
    reason: Literal["max_output_tokens"]


class ResponseError(TypedDict):
    code: Literal["server_error"]
    message: str


class Response(TypedDict):
    id: str
    object: Literal["response"]
    created_at: int
    completed_at: int | None
    model: str
    status: ItemStatus | Literal["failed"]
    error: ResponseError | None
    incomplete_details: IncompleteDetails | None
    output: list[OutputItem]
    usage: NotRequired[ResponseUsage]
    # The rest repeats the request, with the server's defaults filled in.
    instructions: str | None
    max_output_tokens: int | None
    temperature: float
    top_p: float
    top_logprobs: int
    tools: list[dict[str, Any]]
    tool_choice: str | dict[str, Any]
    parallel_tool_calls: bool
    text: dict[str, Any]
    reasoning: dict[str, Any]
    metadata: dict[str, str]
    truncation: Literal["disabled"]
    previous_response_id: str | None
    store: bool


class EventFields(TypedDict, total=False):
    response: Response
    output_index: int
    item: OutputItem
    item_id: str
    content_index: int
    part: OutputText | ReasoningText
    delta: str
    text: str
    logprobs: list[TokenLogprob]
    name: str
    arguments: str
    input: str
    code: str
    message: str
    param: str | None
    error: Error


class ResponseEvent(EventFields):
    """Which fields it has depends on its `type`, as at OpenAI."""

    type: str
    sequence_number: int
