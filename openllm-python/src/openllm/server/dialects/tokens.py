"""/tokenize and /detokenize, in vLLM's shape."""

import asyncio
from typing import Annotated

from pydantic import Discriminator, Field, Tag
from starlette.responses import Response
from typing_extensions import TypedDict

from openllm.server.body import Body, Items
from openllm.server.dialects.conversation import Conversation
from openllm.server.dialects.sampling import token_text
from openllm.server.encoding import json_response, lazily
from openllm.server.job import Job
from openllm.server.limits import MAX_INPUT_CHARS
from openllm.server.route import Route


class TokenizeOptions(Body):
    model: str | None = None
    return_token_strs: bool = False


class TokenizeText(TokenizeOptions):
    prompt: str
    add_special_tokens: bool = True


class TokenizeChat(TokenizeOptions, Conversation):
    refused = (*Conversation.refused, ("add_special_tokens", (False,)))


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


async def tokenize(job: Job, body: TokenizeText | TokenizeChat) -> Response:
    """The token ids that the model would be given for a prompt or a conversation."""
    job.served.find_adapter(body.model)
    return await json_response(await asyncio.to_thread(_tokenize, job, body))


def _tokenize(job: Job, body: TokenizeText | TokenizeChat) -> Tokens:
    llm = job.llm
    if isinstance(body, TokenizeText):
        job.check_prompt(body.prompt)
        tokens = llm.tokenize(body.prompt, add_special_tokens=body.add_special_tokens)
    else:
        messages, options = body.message_dicts(), body.template_options()
        job.check_chat(messages, options)
        tokens = llm.tokenize_chat(messages, **options)
    texts = lazily(token_text(llm.token_bytes(token)) for token in tokens) if body.return_token_strs else None
    return {"count": len(tokens), "max_model_len": llm.context_length, "tokens": tokens, "token_strs": texts}


async def detokenize(job: Job, body: DetokenizeRequest) -> Text:
    """The text of token ids."""
    job.served.find_adapter(body.model)
    return {"prompt": await asyncio.to_thread(job.llm.detokenize, body.tokens)}


ROUTES = (
    Route("/tokenize", tokenize, body=TokenizeRequest, reply=Tokens),
    Route("/detokenize", detokenize, body=DetokenizeRequest, reply=Text),
)
