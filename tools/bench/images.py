"""The time to the first token for a question about one image, against llama-server with its mmproj."""

import base64
import io
import random
import statistics
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack
from typing import NamedTuple

from PIL import Image

from tools import race
from tools.bench import servers
from tools.bench.options import Options
from tools.bench.report import Row

PEER = "llama-server F16"
TARGETS = {"default": 1.4, "int8": 2.0}
WARM_UP_SIZE = (512, 64)
"""A strip has the fewest tiles."""
MOST_OTHER_TOKENS = 16
"""The two may cut the text around the tiles into other tokens, and may have its start cached. A tile has 64 or more."""


class Answer(NamedTuple):
    seconds: float
    prompt_tokens: int


def image(options: Options) -> Iterator[Row]:
    if options.llama_bin is None:
        raise SystemExit("This needs its peer: give --llama-bin with --gguf-dir.")
    gguf = options.gguf("default")
    if not (mmproj := gguf.with_name(f"mmproj-{gguf.name}")).is_file():
        raise SystemExit(f"{mmproj} does not exist. docs/internals/benchmarks.md says how to make it.")
    starts = {f"OpenLLM {mode}": servers.ours(options, mode) for mode in options.modes}
    starts[PEER] = servers.llama(options.llama_bin, gguf, 1, options.slot_tokens, "--mmproj", str(mmproj))
    with ExitStack() as stack:
        urls = {name: stack.enter_context(start).url for name, start in starts.items()}
        run_round(urls, WARM_UP_SIZE, "warm-up")
        rounds = [run_round(urls, options.image_size, f"{options.seed} {n}") for n in range(options.rounds)]
    for mode in options.modes:
        answers = {name: [each[name] for each in rounds] for name in (f"OpenLLM {mode}", PEER)}
        ratios = [peer.seconds / own.seconds for own, peer in zip(*answers.values(), strict=True)]
        size = "x".join(map(str, options.image_size))
        yield Row(
            f"{options.model_name}, {mode}, first token for {size}: lead ({min(ratios):.2f} to {max(ratios):.2f})",
            statistics.median(ratios),
            at_least=TARGETS.get(mode),
            figures={f"{name} s": statistics.median(each.seconds for each in own) for name, own in answers.items()}
            | {f"{name} tokens": own[0].prompt_tokens for name, own in answers.items()},
            details={"seconds": {name: [each.seconds for each in own] for name, own in answers.items()}},
        )


def run_round(urls: dict[str, str], size: tuple[int, int], seed: str) -> dict[str, Answer]:
    picture, answers = new_picture(size, seed), {}
    for name, url in urls.items():
        seconds, tokens = answers[name] = ask(url, picture)
        print(f"  {seed}: {name} {seconds:.2f} s, {tokens} tokens", file=sys.stderr, flush=True)
    counts = {name: answer.prompt_tokens for name, answer in answers.items()}
    if max(counts.values()) - min(counts.values()) > MOST_OTHER_TOKENS:
        raise SystemExit(f"The servers cut the image into other tiles. Their prompts' tokens: {counts}.")
    return answers


def new_picture(size: tuple[int, int], seed: str) -> str:
    """Smooth, so that its JPEG is as small as a photo's. No tile of it has been seen before."""
    colours = Image.frombytes("RGB", (64, 48), random.Random(seed).randbytes(64 * 48 * 3))
    colours.resize(size, Image.Resampling.BICUBIC).save(file := io.BytesIO(), "JPEG", quality=90)
    return f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"


def ask(url: str, picture: str) -> Answer:
    parts = [{"type": "image_url", "image_url": {"url": picture}}, {"type": "text", "text": "Describe this image."}]
    body = {"model": race.served_model(url), "messages": [{"role": "user", "content": parts}], "max_tokens": 1}
    start = time.perf_counter()
    *_, last = race.events(f"{url}/v1/chat/completions", body)
    seconds, usage = time.perf_counter() - start, last.get("usage") or {}
    num_cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0
    if usage.get("completion_tokens") != 1 or num_cached > MOST_OTHER_TOKENS:
        raise SystemExit(f"{url} did not read a new image and make one token; last event: {str(last)[:300]}")
    return Answer(seconds, usage["prompt_tokens"])
