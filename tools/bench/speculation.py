"""What a draft model and prompt lookup gain, and what lookup costs where it cannot help."""

import math
import random
import statistics
import time
from collections.abc import Iterator, Mapping, Sequence

from openllm import LLM
from tools.bench import servers
from tools.bench.chat import QUESTIONS, ask
from tools.bench.costs import kept, with_variants
from tools.bench.laps import Round, lead
from tools.bench.options import Options, quantize_of
from tools.bench.report import Row
from tools.race import Lap, passage
from tools.steering import steered

LETTER = """\
Dear team,

Our next planning meeting is on Monday in the small room on the second floor. Please bring the sales figures for \
the last quarter, and a list of the customers who have not yet renewed their contracts. We will begin with the \
budget, go on to the launch of the new website, and end with the plans for the summer party. If you cannot come \
on Monday, send me your notes by the evening before, so that I can read them out. Coffee and sandwiches will be \
served at noon.

Best wishes,
The office"""
CODE = '''\
def summarize(items):
    """Return the count, the total and the mean of the prices."""
    prices = [item["price"] for item in items if item.get("price") is not None]
    if not prices:
        return {"count": 0, "total": 0.0, "mean": None}
    total = sum(prices)
    return {"count": len(prices), "total": total, "mean": total / len(prices)}'''
EDITS = [
    f"Rewrite this letter with Monday changed to Friday. Change nothing else.\n\n{LETTER}",
    f"Rewrite this code with the function renamed to price_summary. Change nothing else.\n\n```python\n{CODE}\n```",
]
TOO_HOT_TO_REPEAT = {"temperature": 2.0}
"""At the race's own temperature a small model repeats itself, and lookup would gain."""


def draft(options: Options) -> Iterator[Row]:
    for mode in options.modes:
        with (
            servers.ours(options, mode, "--draft-model", options.draft_model) as drafted,
            servers.ours(options, mode) as plain,
        ):
            name = f"{options.model_name}, {mode}, greedy chat: gain from a draft model"
            yield from gain(name, {"with": drafted, "without": plain}, QUESTIONS[:3], 64, options, at_least=1.4)


def lookup(options: Options) -> Iterator[Row]:
    for mode in options.modes:
        with servers.ours(options, mode) as on, servers.ours(options, mode, "--no-prompt-lookup") as off:
            name = f"{options.model_name}, {mode}, editing: gain from prompt lookup"
            yield from gain(name, {"with": on, "without": off}, EDITS, 112, options, at_least=2)
            hot = [with_variants(server, [TOO_HOT_TO_REPEAT]) for server in (on, off)]
            yield from kept(f"prompt lookup, where nothing repeats ({mode})", hot[0], hot[1], options, at_least=0.97)


def steered_lookup(options: Options) -> Iterator[Row]:
    """In this process. One reply repeats its prompt, and the other is another passage of the same manual."""
    for mode in options.modes:
        sides = {
            side: LLM(options.model_for(mode), quantize=quantize_of(mode), prompt_lookup=side == "with")
            for side in ("with", "without")
        }
        for repeats, what, at_least in ((True, "repeats its prompt", 1.8), (False, "is other prose", 0.97)):
            rounds = [
                _steered_round(sides, f"{options.seed} {repeats} {n}", repeats, options) for n in range(options.rounds)
            ]
            name = f"{options.model_name}, {mode}, a steered reply that {what}: gain from prompt lookup"
            yield lead(name, rounds, "with", ["without"], at_least)


def _steered_round(sides: Mapping[str, LLM], seed: str, repeats: bool, options: Options) -> Round:
    rng, tokenize, laps = random.Random(seed), sides["with"].tokenize, {}
    prompt, other = (tokenize(passage(rng, 128))[:128] for _ in range(2))
    reply = (prompt if repeats else other)[: options.num_tokens(128)]
    with steered(lambda _: reply):
        for side, llm in sides.items():
            start = time.perf_counter()
            (output,) = llm.generate(prompt, max_new_tokens=len(reply), ignore_eos=True).outputs
            laps[side] = Lap(len(reply) / (time.perf_counter() - start), math.nan)
            if list(output.token_ids) != reply:
                raise SystemExit("The reply did not follow the steering.")
    return laps


def gain(
    name: str,
    sides: Mapping[str, servers.Server],
    prompts: Sequence[str],
    max_tokens: int,
    options: Options,
    *,
    at_least: float,
) -> Iterator[Row]:
    """Greedy replies must not change, so a gain comes with the check that they did not."""
    prompts = prompts[: options.num_requests(len(prompts))]
    rounds: list[Round] = [{} for _ in range(options.rounds)]
    texts: dict[str, list[str]] = {side: [] for side in sides}
    for n, laps in enumerate(rounds):
        # The number keeps a later round from finding its prompts in the prefix cache.
        system = f"You are helpful assistant number {n + 1}."
        for side, server in sides.items():
            replies = [ask(server.url, [prompt], options.num_tokens(max_tokens), system) for prompt in prompts]
            speed = sum(r.usage["completion_tokens"] for r in replies) / sum(r.seconds for r in replies)
            laps[side] = Lap(speed, statistics.median(reply.first_token_s for reply in replies))
            texts[side] += [reply.text for reply in replies]
    yield lead(name, rounds, "with", ["without"], at_least)
    num_changed = sum(a != b for a, b in zip(texts["with"], texts["without"], strict=True))
    yield Row(f"{name}; replies that changed", num_changed, at_most=0, details={"replies": texts})
