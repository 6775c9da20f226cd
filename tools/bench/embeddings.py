"""Embeddings and reranking against sentence-transformers and ONNX Runtime's int8, in one process.

Every contender is given texts, and has the same threads. The peers get batches of like length, in whichever of
`BATCH_SIZES` is fastest for each in the round. We get as many tries.
"""

import asyncio
import functools
import importlib.util
import random
import statistics
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from huggingface_hub import hf_hub_download
from numpy.typing import NDArray
from sentence_transformers import CrossEncoder, SentenceTransformer
from tokenizers import Tokenizer

from openllm.embedding import Embedder, Reranker
from openllm.machine.cpus import usable_cpus
from openllm.store import resolve
from openllm_core.engine_config import EngineConfig
from tools.bench.options import EMBEDDER, Options, quantize_of
from tools.bench.report import Row

RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
PUBLISHED_ONNX = {EMBEDDER: ("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx")}
BATCH_SIZES = (8, 32)
WORDS = "the a of in river city market model small old green reads builds crosses sells under quickly unbelievable"
QUERY = "Which river crosses the old city?"
TARGETS = {("default", "sentence-transformers"): 1.4, ("int8", "sentence-transformers"): 2.2, ("int8", "ONNX int8"): 1}
LEAST_COSINES = {"default": 0.9999, "int8": 0.99}
_SETTLING_SECONDS = 0.1
"""The peers' threads spin for a while after their work."""

Ours = Callable[[list[str]], Any]
Peer = Callable[[list[str], int], Any]
"""It is also given the size of its batches."""


def embeddings(options: Options) -> Iterator[Row]:
    torch.set_num_threads(usable_cpus())
    engines = {mode: EngineConfig(quantize=quantize_of(mode), device="cpu") for mode in options.modes}
    has_onnx = all(map(importlib.util.find_spec, ("onnxruntime", "onnx")))
    if not has_onnx:
        print("ONNX Runtime is left out: install onnxruntime and onnx.", file=sys.stderr)
    passages = _texts(options.num_requests(64), 150, options.seed)

    files = resolve(options.model).files
    ours: dict[str, Ours] = {mode: _embedding(Embedder(files, engine=engine)) for mode, engine in engines.items()}
    reference = SentenceTransformer(str(files.path), device="cpu")
    peers: dict[str, Peer] = {"sentence-transformers": lambda texts, size: reference.encode(texts, batch_size=size)}
    if has_onnx and options.model in PUBLISHED_ONNX:
        session = _session(Path(hf_hub_download(*PUBLISHED_ONNX[options.model])))
        peers["ONNX int8"] = functools.partial(_on_onnx, session, _tokenizer(files.path), None)
    yield from _race("sentences", _texts(options.num_requests(256), 20, options.seed), ours, peers, options)
    yield from _race("passages", passages, ours, peers, options)

    files = resolve(RERANKER).files
    ours = {mode: _scoring(Reranker(files, engine=engine)) for mode, engine in engines.items()}
    ranker = CrossEncoder(str(files.path), device="cpu")
    peers = {"sentence-transformers": lambda texts, size: ranker.predict([(QUERY, t) for t in texts], batch_size=size)}
    if has_onnx:
        session = _session(_exported(ranker.model, options.out / f"{Path(RERANKER).name}-int8.onnx"))
        peers["ONNX int8"] = functools.partial(_on_onnx, session, _tokenizer(files.path), QUERY)
    yield from _race("reranking", passages, ours, peers, options)


def _texts(count: int, most_words: int, seed: str) -> list[str]:
    generator = random.Random(seed)
    return [" ".join(generator.choices(WORDS.split(), k=generator.randint(3, most_words))) for _ in range(count)]


def _race(
    name: str, texts: list[str], ours: Mapping[str, Ours], peers: Mapping[str, Peer], options: Options
) -> Iterator[Row]:
    runs = {mode: [functools.partial(run, texts)] * len(BATCH_SIZES) for mode, run in ours.items()}
    runs |= {peer: [functools.partial(run, texts, size) for size in BATCH_SIZES] for peer, run in peers.items()}
    answers = {who: np.asarray(own[0]()) for who, own in runs.items()}  # It warms them up too.
    rounds = [{who: len(texts) / min(map(_timed, own)) for who, own in runs.items()} for _ in range(options.rounds)]
    for (mode, peer), target in TARGETS.items():
        if mode in ours and peer in peers:
            yield Row(
                f"{name}, {mode}, over {peer}",
                statistics.median(rates[mode] / rates[peer] for rates in rounds),
                at_least=target,
                figures={f"{who} inputs/s": statistics.median(rates[who] for rates in rounds) for who in (mode, peer)},
                details={"inputs_per_s": rounds},
            )
    expected = answers.pop("sentence-transformers")
    for who, found in answers.items():
        if expected.ndim == 1:
            yield Row(f"{name}, {who}, largest difference of a score", float(np.abs(found - expected).max()))
        else:
            cosine = float((_unit(found) * _unit(expected)).sum(1).min())
            yield Row(f"{name}, {who}, least cosine", cosine, LEAST_COSINES.get(who), figures={"1 - it": 1 - cosine})


def _timed(work: Callable[[], object]) -> float:
    time.sleep(_SETTLING_SECONDS)
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def _unit(vectors: NDArray[Any]) -> NDArray[Any]:
    return np.asarray(vectors / np.linalg.norm(vectors, axis=1, keepdims=True))


def _embedding(embedder: Embedder) -> Ours:
    async def embed(texts: list[str], vectors: list[list[float]]) -> None:
        vectors += (await embedder.embed(texts)).embeddings

    def run(texts: list[str]) -> list[list[float]]:
        vectors: list[list[float]] = []
        asyncio.run(embed(texts, vectors))  # Not as its result, of which asyncio.run makes a repr.
        return vectors

    return run


def _scoring(reranker: Reranker) -> Ours:
    def run(texts: list[str]) -> list[float]:
        results = asyncio.run(reranker.rerank(QUERY, texts)).results
        return [result.relevance_score for result in sorted(results, key=lambda result: result.index)]

    return run


def _tokenizer(folder: Path) -> Tokenizer:
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer


def _session(file: Path) -> Any:
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = usable_cpus()
    return onnxruntime.InferenceSession(file, settings, providers=["CPUExecutionProvider"])


def _on_onnx(session: Any, tokenizer: Tokenizer, query: str | None, texts: list[str], size: int) -> NDArray[Any]:
    """Scores if there is a query, and otherwise vectors that are pooled by their mean."""
    encodings = tokenizer.encode_batch_fast([(query, text) for text in texts] if query else texts)
    order, results = np.argsort([-len(each) for each in encodings]), []
    for first in range(0, len(order), size):
        batch = [encodings[index] for index in order[first : first + size]]
        ids, mask, types = np.zeros((3, len(batch), len(batch[0])), np.int64)
        for row, each in enumerate(batch):
            ids[row, : len(each)], mask[row, : len(each)], types[row, : len(each)] = each.ids, 1, each.type_ids
        output = session.run(None, {"input_ids": ids, "attention_mask": mask, "token_type_ids": types})[0]
        results.append(output[:, 0] if query else _unit(np.einsum("btc,bt->bc", output, mask.astype(np.float32))))
    return np.concatenate(results)[np.argsort(order)]


def _exported(model: Any, file: Path) -> Path:
    """With int8 weights that have a scale for each channel. Inputs are quantised as they come."""
    from onnxruntime.quantization import QuantType, quantize_dynamic

    class Logits(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = model

        def forward(self, ids: torch.Tensor, mask: torch.Tensor, types: torch.Tensor) -> Any:
            biases = (1 - mask[:, None, None].float()) * -1e4
            return self.model(input_ids=ids, attention_mask=biases, token_type_ids=types).logits

    if not file.exists():
        names, ones = ["input_ids", "attention_mask", "token_type_ids"], torch.ones((2, 5), dtype=torch.int64)
        axes = {name: {0: "batch", 1: "token"} for name in names}
        attention = model.config._attn_implementation
        model.set_attn_implementation("eager")  # The form that ONNX Runtime knows how to fuse.
        with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
            floats, inputs = Path(folder, "model.onnx"), (ones, ones.clone(), ones.clone())
            torch.onnx.export(Logits().eval(), inputs, floats, input_names=names, dynamic_axes=axes, dynamo=False)
            quantize_dynamic(floats, file, per_channel=True, reduce_range=True, weight_type=QuantType.QInt8)
        model.set_attn_implementation(attention)
    return file
