"""Compare our embeddings and reranking with sentence-transformers', side by side in one process.

python tools/bench_embeddings.py [--inputs 256] [--rounds 3]
"""

import argparse
import asyncio
import random
import time
from collections.abc import Callable
from typing import Any

import numpy as np
from sentence_transformers import CrossEncoder, SentenceTransformer

from openllm.embedding import Embedder, Reranker
from openllm.store import resolve

WORDS = "the a of in river city market model small old green reads builds crosses sells under quickly unbelievable"
QUERY = "Which river crosses the old city?"

Work = Callable[[], Any]


def make_texts(count: int, most_words: int) -> list[str]:
    generator = random.Random(0)
    return [" ".join(generator.choices(WORDS.split(), k=generator.randint(3, most_words))) for _ in range(count)]


def compare(name: str, num_inputs: int, ours: Work, theirs: Work, num_rounds: int) -> None:
    """They take turns, so that a busy machine slows both. The first round warms up, and checks the answers."""
    difference = np.abs(np.asarray(ours()) - np.asarray(theirs())).max()
    seconds = np.array([[timed(ours), timed(theirs)] for _ in range(num_rounds)])
    our_rate, their_rate = num_inputs / seconds.min(axis=0)
    print(
        f"| {name} | {our_rate:.0f} | {their_rate:.0f} | {our_rate / their_rate:.2f} | {difference:.0e} |", flush=True
    )


def timed(work: Work) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def race_embeddings(model_id: str, num_inputs: int, num_rounds: int) -> None:
    files = resolve(model_id).files
    ours, theirs = Embedder(files), SentenceTransformer(str(files.path))
    sentences, passages = make_texts(num_inputs, 20), make_texts(num_inputs, 150)

    async def together(texts: list[str]) -> list[list[float]]:
        return (await ours.embed(texts)).embeddings

    async def in_turn() -> list[list[list[float]]]:
        return [await together([text]) for text in sentences]

    async def at_once() -> list[list[list[float]]]:
        return await asyncio.gather(*(together([text]) for text in sentences))

    def their_singles() -> list[Any]:
        return [theirs.encode([text]) for text in sentences]

    loads: dict[str, tuple[Work, Work]] = {
        "sentences, one request": (lambda: asyncio.run(together(sentences)), lambda: theirs.encode(sentences)),
        "passages, one request": (lambda: asyncio.run(together(passages)), lambda: theirs.encode(passages)),
        "sentences, one after another": (lambda: asyncio.run(in_turn()), their_singles),
        "sentences, concurrent requests (theirs in turn)": (lambda: asyncio.run(at_once()), their_singles),
    }
    for name, (our_work, their_work) in loads.items():
        compare(name, num_inputs, our_work, their_work, num_rounds)


def race_reranking(model_id: str, num_inputs: int, num_rounds: int) -> None:
    files = resolve(model_id).files
    ours, theirs, documents = Reranker(files), CrossEncoder(str(files.path)), make_texts(num_inputs, 150)

    def our_scores() -> list[float]:
        results = asyncio.run(ours.rerank(QUERY, documents)).results
        return [result.relevance_score for result in sorted(results, key=lambda result: result.index)]

    pairs = [(QUERY, document) for document in documents]
    compare("reranking passages", num_inputs, our_scores, lambda: theirs.predict(pairs), num_rounds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--embedding-model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--rerank-model", default="cross-encoder/ms-marco-MiniLM-L6-v2")
    parser.add_argument("--inputs", type=int, default=256)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    print("| Inputs a second | OpenLLM | sentence-transformers | Ratio | Largest difference |\n|---|---|---|---|---|")
    race_embeddings(options.embedding_model, options.inputs, options.rounds)
    race_reranking(options.rerank_model, options.inputs, options.rounds)


if __name__ == "__main__":
    main()
