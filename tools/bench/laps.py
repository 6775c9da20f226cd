"""Contenders take turns within each round, so that a drifting machine slows them alike."""

import math
import statistics
import sys
import time
from collections.abc import Callable, Mapping, Sequence

from tools.bench.options import Options
from tools.bench.report import Row
from tools.race import Lap, Load, prompts_of

Contender = Callable[[Load, str], Lap]
"""Runs a load on the prompts of a seed."""

Round = dict[str, Lap]

GenerateBatch = Callable[[list[str], int], int]
"""Continues each prompt by so many tokens, and returns how many it made in all."""


def run_round(contenders: Mapping[str, Contender], load: Load, seed: str) -> Round:
    laps = {}
    for name, contender in contenders.items():
        laps[name] = contender(load, seed)
        print(f"  {seed}: {name} {laps[name].tokens_per_s:.3g} tokens/s", file=sys.stderr, flush=True)
    return laps


def run_rounds(contenders: Mapping[str, Contender], load_name: str, options: Options) -> list[Round]:
    load = options.load(load_name)
    return [run_round(contenders, load, f"{options.seed} {load_name} {n}") for n in range(options.rounds)]


def lead(name: str, rounds: Sequence[Round], ours: str, rivals: Sequence[str], at_least: float | None = None) -> Row:
    """The median, over the rounds, of our speed over that of the round's best rival."""
    laps = {who: [laps[who] for laps in rounds if who in laps] for who in [ours, *rivals]}
    ratios = [
        laps[ours].tokens_per_s / max(laps[rival].tokens_per_s for rival in rivals if rival in laps) for laps in rounds
    ]
    return Row(
        name,
        statistics.median(ratios),
        at_least=at_least,
        figures={who: round(statistics.median(lap.tokens_per_s for lap in own), 2) for who, own in laps.items()},
        details={
            "tokens_per_s": {who: [lap.tokens_per_s for lap in own] for who, own in laps.items()},
            "first_token_s": {
                who: [lap.first_token_s for lap in own if not math.isnan(lap.first_token_s)]
                for who, own in laps.items()
            },
        },
    )


def in_batches(generate: GenerateBatch) -> Contender:
    """A library as a contender: it is given as many prompts at a time as the load has users."""

    def contender(load: Load, seed: str) -> Lap:
        prompts = prompts_of(load, seed)
        start = time.perf_counter()
        made = sum(generate(prompts[i : i + load.users], load.new_tokens) for i in range(0, len(prompts), load.users))
        seconds = time.perf_counter() - start
        if made != load.requests * load.new_tokens:
            raise SystemExit(f"A library made {made} tokens of {load.requests * load.new_tokens}.")
        return Lap(made / seconds, math.nan)

    return contender
