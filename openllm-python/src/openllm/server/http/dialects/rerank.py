"""/v1/rerank, in Cohere's shape."""

from typing import Annotated, NotRequired

from pydantic import Field
from typing_extensions import TypedDict

from openllm.server.exchange import Exchange
from openllm.server.http.body import Body, Integer, Items
from openllm.server.http.route import Route
from openllm.server.limits import MAX_INPUTS


class Document(TypedDict):
    text: str


class RerankRequest(Body):
    refused = (("max_chunks_per_doc", (1,)), ("max_tokens_per_doc", ()), ("rank_fields", (["text"],)))

    query: str
    documents: Annotated[Items[str | Document], Field(min_length=1, max_length=MAX_INPUTS)]
    model: str | None = None
    top_n: Annotated[Integer, Field(ge=1)] | None = None
    return_documents: bool = False
    truncate: bool = False
    """Cut a pair that is too long, where otherwise it is refused."""


class Ranked(TypedDict):
    index: int
    relevance_score: float
    document: NotRequired[Document]


class RerankUsage(TypedDict):
    total_tokens: int


class Ranking(TypedDict):
    id: str
    model: str
    results: list[Ranked]
    usage: RerankUsage


async def rerank(exchange: Exchange, body: RerankRequest) -> Ranking:
    """Order documents by how well each answers a query."""
    await exchange.use(body.model, "reranks")
    texts = [document if isinstance(document, str) else document["text"] for document in body.documents]
    output = await exchange.rerank(body.query, texts, truncate=body.truncate)
    results: list[Ranked] = [
        {"index": result.index, "relevance_score": result.relevance_score} for result in output.results[: body.top_n]
    ]
    if body.return_documents:
        for result in results:
            result["document"] = {"text": texts[result["index"]]}
    return {
        "id": f"rerank-{exchange.id}",
        "model": exchange.model_name,
        "results": results,
        "usage": {"total_tokens": output.num_tokens},
    }


ROUTES = (Route("/v1/rerank", rerank, body=RerankRequest, reply=Ranking),)
