"""/tokenize and /detokenize, in vLLM's shape."""

from typing import Annotated

from pydantic import Discriminator, Field, Tag
from starlette.responses import Response
from typing_extensions import TypedDict

from openllm.lanes import in_lane
from openllm.server.exchange import Exchange
from openllm.server.http.body import Body, Items
from openllm.server.http.dialects.conversation import ConversationBody
from openllm.server.http.dialects.sampling import token_text
from openllm.server.http.encoding import json_response, lazily
from openllm.server.http.route import Route
from openllm.server.limits import MAX_INPUT_CHARS


class TokenizeOptions(Body):
    model: str | None = None
    return_token_strs: bool = False


class TokenizeText(TokenizeOptions):
    prompt: str
    add_special_tokens: bool = True


class TokenizeChat(TokenizeOptions, ConversationBody):
    refused = (*ConversationBody.refused, ("add_special_tokens", (False,)))


TokenizeRequest = Annotated[
    Annotated[TokenizeText, Tag("<text>")] | Annotated[TokenizeChat, Tag("<chat>")],
    Discriminator(lambda body: "<chat>" if isinstance(body, dict) and body.get("messages") is not None else "<text>"),
]


class DetokenizeRequest(Body):
    model: str | None = None
    tokens: Annotated[Items[int], Field(max_length=MAX_INPUT_CHARS)]


class Tokens(TypedDict):
    count: int
    max_model_len: int
    tokens: list[int]
    token_strs: list[str] | None


class Text(TypedDict):
    prompt: str


async def tokenize(exchange: Exchange, body: TokenizeText | TokenizeChat) -> Response:
    """The token ids that the model would be given for a prompt or a conversation."""
    adapter = await exchange.use(body.model, None)
    llm = exchange.llm
    if isinstance(body, TokenizeText):
        exchange.check_prompt(body.prompt)
        tokens = await in_lane(len(body.prompt), lambda: llm.tokenize(body.prompt, body.add_special_tokens))
    else:
        tokens = await exchange.render_chat(
            llm.tokenize_chat, body.message_dicts(), adapter, body.conversation_options()
        )
    texts = lazily(token_text(llm.token_bytes(token)) for token in tokens) if body.return_token_strs else None
    reply: Tokens = {"count": len(tokens), "max_model_len": llm.context_length, "tokens": tokens, "token_strs": texts}
    return await json_response(reply)


async def detokenize(exchange: Exchange, body: DetokenizeRequest) -> Text:
    """The text of token ids."""
    await exchange.use(body.model, None)
    return {"prompt": await in_lane(len(body.tokens), lambda: exchange.llm.detokenize(body.tokens))}


ROUTES = (
    Route("/tokenize", tokenize, body=TokenizeRequest, reply=Tokens),
    Route("/detokenize", detokenize, body=DetokenizeRequest, reply=Text),
)
