"""Perplexity and mean KL divergence against weights in float32: a GGUF file's own, or else the checkpoint's.

The text is cut into windows, and the second half of each is scored, as llama-perplexity does. That program is
handed our token ids and our reference in a file, so all figures are for the very same tokens.
"""

import hashlib
import re
import struct
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

from openllm import store
from openllm.machine.cpus import usable_cpus
from openllm.models.gguf.reading import open_gguf
from openllm.runners.fused import load_fused
from openllm.runners.fused.cache import plan_cache
from openllm.runners.fused.packing import DecoderPacker
from openllm.runners.fused.runner import FusedRunner
from openllm.runners.step import lone_chunk
from openllm.store.folders import is_gguf
from openllm.weights.checkpoint import Checkpoint, QuantizedMatrix
from openllm.weights.packed_file import PackedFile
from openllm_core.backend import ModelFiles
from openllm_core.engine_config import EngineConfig
from tools.bench.options import FILE_MODES, Options, quantize_of
from tools.bench.report import Row

WINDOW = 512
NUM_SCORED = WINDOW // 2 - 1
MOST_PERCENT = {"default": 0.1, "int8": 1.0}

Floats = NDArray[np.float32]
Tokens = NDArray[np.int32]


class Score(NamedTuple):
    perplexity: float
    mean_kl: float


def quality(options: Options) -> Iterator[Row]:
    windows = read_windows(options, store.resolve(options.model).files)
    for mode in options.modes:
        yield from quality_of(options, mode, windows)


def quality_of(options: Options, mode: str, windows: Tokens) -> Iterator[Row]:
    """A GGUF file is held against its own weights, and the other modes against the checkpoint's."""
    files = store.resolve(options.model_for(mode)).files
    reference = cached_reference(files, windows, options.out)
    exact = score(iter(reference), reference, windows).perplexity

    def row(who: str, result: Score, at_most: float | None = None) -> Row:
        figures = {"perplexity": result.perplexity, "float32": exact, "mean KL": result.mean_kl}
        name = f"{who}: % of perplexity over float32, on {len(windows) * NUM_SCORED:,} tokens"
        return Row(name, 100 * (result.perplexity / exact - 1), at_most=at_most, figures=figures)

    with closing(load_fused(files, EngineConfig(quantize=quantize_of(mode)), {})) as runner:
        ours = score(logprobs_of(runner, windows), reference, windows)
        num_bytes = sum(array.nbytes for array in runner.weights.arrays.values())
    yield row(mode, ours, MOST_PERCENT.get(mode))
    if options.llama_bin and mode in ("int4", *FILE_MODES):
        kind = "Q4_K_M" if mode == "int4" else mode
        theirs = llama_score(options.llama_bin, options.gguf(kind), reference, windows)
        yield row(f"llama.cpp {kind}", theirs)
        figures = {"ours": ours.mean_kl, "llama.cpp": theirs.mean_kl}
        yield Row(f"{mode}: mean KL over llama.cpp's", ours.mean_kl / theirs.mean_kl, at_most=1, figures=figures)
        share = num_bytes / options.gguf(kind).stat().st_size
        yield Row(f"{mode}: packed bytes over the {kind} file's", share, at_most=1 if mode == "int4" else 1.1)


def read_windows(options: Options, files: ModelFiles) -> Tokens:
    if options.text is None:
        raise SystemExit("Give a file of ordinary prose with --text. docs/internals/benchmarks.md names one.")
    tokenizer = Tokenizer.from_file(str(files.path / "tokenizer.json"))
    token_ids = tokenizer.encode(options.text.read_text(encoding="utf-8-sig"), add_special_tokens=False).ids
    if len(token_ids) < (needed := options.windows * WINDOW):
        raise SystemExit(f"{options.text} has {len(token_ids)} tokens, and {options.windows} windows take {needed}.")
    windows = np.array(token_ids[:needed], np.int32).reshape(-1, WINDOW)
    for bos in tokenizer.encode("").ids:
        windows[:, 0] = bos  # As llama-perplexity does, for a model that expects one.
    return windows


def log_softmax(logits: Floats) -> Floats:
    shifted: Floats = logits - logits.max(axis=-1, keepdims=True)
    shifted -= np.log(np.exp(shifted).sum(axis=-1, keepdims=True))
    return shifted


def score(logprobs: Iterator[Floats], reference: Floats, windows: Tokens) -> Score:
    losses, divergences = [], []
    for found, expected, window in zip(logprobs, reference, windows, strict=True):
        losses.append(-found[np.arange(NUM_SCORED), window[-NUM_SCORED:]].mean(dtype=np.float64))
        divergences.append((np.exp(expected) * (expected - found)).sum(dtype=np.float64) / NUM_SCORED)
    return Score(float(np.exp(np.mean(losses))), float(np.mean(divergences)))


def cached_reference(files: ModelFiles, windows: Tokens, folder: Path) -> Floats:
    """Log-probabilities, [window, position, token]. They are the slowest part, so they are kept."""
    key = hashlib.sha256(bytes(files.path) + str(files.path.stat().st_size).encode() + windows.tobytes()).hexdigest()
    path = folder / f"reference-v1-{key[:16]}.npy"
    if not path.exists():
        rows = (
            widened_logprobs(files, windows, folder) if is_gguf(files.path) else transformers_logprobs(files, windows)
        )
        np.save(partial := path.with_suffix(".partial.npy"), np.stack([*rows]))
        partial.replace(path)
    reference: Floats = np.load(path, mmap_mode="r")
    return reference


def transformers_logprobs(files: ModelFiles, windows: Tokens) -> Iterator[Floats]:
    import torch
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(files.path, dtype="float32").requires_grad_(False)
    for window in torch.from_numpy(windows).long():
        yield log_softmax(model(window[None, :-1], logits_to_keep=NUM_SCORED).logits[0].numpy())


class Widened:
    """A checkpoint whose quantised matrices read as the float32 weights that they stand for."""

    def __init__(self, stored: Checkpoint) -> None:
        self._stored, self._matrices = stored, {f"{name}.weight": each for name, each in stored.quantized.items()}
        self.config, self.vocabulary, self.num_bytes = stored.config, stored.vocabulary, stored.num_bytes
        self.shapes = {**stored.shapes, **{name: matrix.shape for name, matrix in self._matrices.items()}}
        self.quantized: dict[str, QuantizedMatrix] = {}

    def read(self, name: str, rows: slice = slice(None)) -> NDArray[Any]:
        if matrix := self._matrices.get(name):
            return np.concatenate([*matrix.widened_slabs(range(matrix.shape[0])[rows])])
        return self._stored.read(name, rows)


def widened_logprobs(files: ModelFiles, windows: Tokens, folder: Path) -> Iterator[Floats]:
    """By the fused runner with float32 weights, products and cache, which the tests hold against transformers."""
    checkpoint, architecture, _ = open_gguf(files.path)
    with tempfile.TemporaryDirectory(dir=folder) as room:
        file = PackedFile(Path(room), "widened", DecoderPacker(Widened(checkpoint), architecture, None, None).entries)
        cache = plan_cache(architecture, file, [], EngineConfig(kv_cache_dtype="float32"))
        with closing(FusedRunner(architecture, file, [], cache, usable_cpus())) as runner:
            yield from logprobs_of(runner, windows)


def logprobs_of(runner: FusedRunner, windows: Tokens) -> Iterator[Floats]:
    runner.allocate(lone_chunk(runner.cache_needs, range(WINDOW), 0)[1])
    for window in windows[:, :-1].tolist():
        yield log_softmax(runner.run(lone_chunk(runner.cache_needs, window, NUM_SCORED)[:1]))


def llama_score(llama_bin: Path, gguf: Path, reference: Floats, windows: Tokens) -> Score:
    with tempfile.TemporaryDirectory() as folder:
        base = Path(folder, "base.kld")
        write_llama_base(base, reference, windows)
        sizes = ["-c", str(WINDOW), "-t", str(usable_cpus())]
        command = [llama_bin / "llama-perplexity", "-m", gguf, *sizes, "--kl-divergence", "--kl-divergence-base", base]
        done = subprocess.run([str(part) for part in command], capture_output=True, text=True, errors="replace")
    perplexity = re.search(r"Mean PPL\(Q\) +: +([\d.]+)", done.stdout)
    divergence = re.search(r"Mean +KLD: +([\d.]+)", done.stdout)
    if not (perplexity and divergence):
        raise SystemExit(f"{done.stderr[-2000:]}\nllama-perplexity gave no result.")
    return Score(float(perplexity[1]), float(divergence[1]))


def write_llama_base(path: Path, reference: Floats, windows: Tokens) -> None:
    """llama-perplexity's format: a header, the tokens, then each position's log-probabilities in 16-bit fixed point."""
    vocab_size = reference.shape[-1]
    floor, levels = -32.0, 2**16 - 1
    rows = np.zeros(NUM_SCORED, [("step", "<f4"), ("floor", "<f4"), ("levels", "<u2", vocab_size + vocab_size % 2)])
    rows["step"], rows["floor"] = -floor / levels, floor
    with path.open("wb") as file:
        file.write(b"_logits_" + struct.pack("<3i", WINDOW, vocab_size, len(windows)) + windows.tobytes())
        for logprobs in reference:
            rows["levels"][:, :vocab_size] = np.rint((1 - logprobs / floor).clip(0, 1) * levels)
            file.write(rows.tobytes())
