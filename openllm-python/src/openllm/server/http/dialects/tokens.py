"""/tokenize and /detokenize, in vLLM's shape and in llama-server's."""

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


class TokenizeContent(TokenizeOptions):
    """llama-server's request."""

    content: str
    add_special: bool = False
    parse_special: bool = True
    with_pieces: bool = False


class TokenizeChat(TokenizeOptions, ConversationBody):
    refused = (*ConversationBody.refused, ("add_special_tokens", (False,)))


def _kind(body: object) -> str:
    given = body if isinstance(body, dict) else {}
    return next((f"<{key}>" for key in ("messages", "prompt", "content") if given.get(key) is not None), "<prompt>")


TokenizeRequest = Annotated[
    Annotated[TokenizeText, Tag("<prompt>")]
    | Annotated[TokenizeContent, Tag("<content>")]
    | Annotated[TokenizeChat, Tag("<messages>")],
    Discriminator(_kind),
]


class DetokenizeRequest(Body):
    model: str | None = None
    tokens: Annotated[Items[int], Field(max_length=MAX_INPUT_CHARS)]


class Piece(TypedDict):
    id: int
    piece: str | list[int]
    """Its bytes, if they are only part of a character."""


class Tokens(TypedDict):
    count: int
    max_model_len: int
    tokens: list[int] | list[Piece]
    token_strs: list[str] | None


class Text(TypedDict):
    prompt: str
    content: str


async def tokenize(exchange: Exchange, body: TokenizeText | TokenizeContent | TokenizeChat) -> Response:
    """The token ids that the model would be given for a prompt or a conversation."""
    adapter = await exchange.use(body.model, None)
    llm = exchange.llm
    if isinstance(body, TokenizeText):
        exchange.check_prompt(body.prompt)
        tokens = await in_lane(len(body.prompt), lambda: llm.tokenize(body.prompt, body.add_special_tokens))
    elif isinstance(body, TokenizeContent):
        exchange.check_prompt(body.content)
        tokens = await in_lane(
            len(body.content), lambda: llm.tokenize(body.content, body.add_special, parse_special=body.parse_special)
        )
    else:
        tokens = await exchange.render_chat(
            llm.tokenize_chat, body.message_dicts(), adapter, body.conversation_options()
        )
    texts = lazily(token_text(llm.token_bytes(token)) for token in tokens) if body.return_token_strs else None
    reply: Tokens = {"count": len(tokens), "max_model_len": llm.context_length, "tokens": tokens, "token_strs": texts}
    if isinstance(body, TokenizeContent) and body.with_pieces:
        reply["tokens"] = lazily(_piece(token, llm.token_bytes(token)) for token in tokens)
    return await json_response(reply)


def _piece(token_id: int, utf8: bytes) -> Piece:
    try:
        return {"id": token_id, "piece": utf8.decode()}
    except UnicodeDecodeError:
        return {"id": token_id, "piece": list(utf8)}


async def detokenize(exchange: Exchange, body: DetokenizeRequest) -> Text:
    """The text of token ids."""
    await exchange.use(body.model, None)
    text = await in_lane(len(body.tokens), lambda: exchange.llm.detokenize(body.tokens))
    return {"prompt": text, "content": text}


ROUTES = (
    Route("/tokenize", tokenize, body=TokenizeRequest, reply=Tokens, takes_images=True),
    Route("/detokenize", detokenize, body=DetokenizeRequest, reply=Text),
)
