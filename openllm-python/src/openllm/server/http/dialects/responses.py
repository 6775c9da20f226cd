"""OpenAI's /v1/responses."""

import json
from collections.abc import Sequence

from pydantic_core import to_json
from starlette.responses import Response

from openllm.server.errors import Failure
from openllm.server.exchange import Exchange
from openllm.server.http import sse
from openllm.server.http.dialects import responses_replies as replies
from openllm.server.http.dialects.blocks import BlockReader, ContentBlock
from openllm.server.http.dialects.responses_events import ResponseEvents
from openllm.server.http.dialects.responses_input import History
from openllm.server.http.dialects.responses_output import ResponseWriter
from openllm.server.http.dialects.responses_request import ResponseRequest
from openllm.server.http.dialects.responses_tools import Offer
from openllm.server.http.dialects.translation import Transcript, renaming
from openllm.server.http.encoding import json_response
from openllm.server.http.route import Route
from openllm.server.images import images_in, replace_images

_FIELD_NAMES = {"messages": "input", "response_format": "text.format"}


async def respond(exchange: Exchange, body: ResponseRequest) -> replies.Response | Response | sse.Events:
    """Answer a text or a conversation, which may go on from an earlier response."""
    adapter = await exchange.use(body.model)
    history = body.history(_recall(exchange, body.previous_response_id))
    offers = body.offers(history)
    with renaming(_FIELD_NAMES):
        conversation = await exchange.read_conversation(body.messages(history), body.conversation_options(offers))
        stream = await exchange.chat(conversation, adapter, body.options(), is_limit_a_ceiling=body.limit is not None)
    reader = BlockReader(stream)
    writer = ResponseWriter(exchange, body, reader, offers)

    def finish() -> replies.Response:
        response = writer.finished()
        return {**response, "store": body.store and _keep(exchange, response["id"], history, reader.blocks)}

    if body.stream:
        events = ResponseEvents(writer, reader)
        exchange.failure_events, exchange.idle_events = events.failed, events.idle
        return events.tell(finish)
    await reader.read_all()
    return await json_response(finish()) if writer.has_logprobs else finish()


def _recall(exchange: Exchange, response_id: str | None) -> History:
    if response_id is None:
        return History()
    kept = exchange.catalog.responses.get(exchange.caller, response_id)
    if kept is None:
        message = f"The response {response_id[:200]!r} is not stored here: send the whole conversation as input."
        raise Failure(400, "previous_response_not_found", message, param="previous_response_id")
    messages, offers = json.loads(kept.conversation)
    return History(replace_images(messages, kept.images.__getitem__), [Offer(*fields) for fields in offers])


def _keep(exchange: Exchange, response_id: str, history: History, blocks: Sequence[ContentBlock]) -> bool:
    reply = Transcript()
    for block in blocks:
        if block.kind == "call":
            reply.add_call(block.call_id, block.name, block.text)
        elif block.kind == "reasoning":
            reply.add_thought(block.text)
        else:
            reply.add_content("assistant", block.text)
    images = images_in(history.messages)
    messages = replace_images([*history.messages, *reply.messages()], images.index)
    return exchange.catalog.responses.put(exchange.caller, response_id, to_json([messages, history.offers]), images)


ROUTES = (
    Route(
        "/v1/responses",
        respond,
        body=ResponseRequest,
        reply=replies.Response,
        event=replies.ResponseEvent,
        takes_images=True,
    ),
)
