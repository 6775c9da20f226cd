"""What the prefix cache on disk saves after a restart, and what writing it costs."""

import random
import time
from collections.abc import Iterator
from functools import partial

from tools.bench import servers
from tools.bench.chat import ask
from tools.bench.costs import kept
from tools.bench.options import Options
from tools.bench.report import Row
from tools.race import Lap, Load, passage

FLAGS = ("--disk-cache-size", "4GiB")
DOCUMENT_WORDS = 4700


def restart(options: Options) -> Iterator[Row]:
    document = passage(random.Random(options.seed), DOCUMENT_WORDS)
    turns, system = [f"{document}\n\nWhat is this text about?"], "You are a helpful assistant. /no_think"
    for mode in options.modes:
        with servers.ours(options, mode, *FLAGS, warm_up=False) as server:
            cold = ask(server.url, turns, options.num_tokens(48), system)
        for number in range(options.rounds):
            with servers.ours(options, mode, *FLAGS, warm_up=False) as server:
                ready_s = time.perf_counter() - server.started_at
                warm = ask(server.url, turns, options.num_tokens(48), system)
            name = f"{options.model_name}, {mode}, restart {number + 1}"
            figures = {
                "prompt tokens": warm.usage["prompt_tokens"],
                "cached": warm.usage["prompt_tokens_details"]["cached_tokens"],
                "seconds when cold": cold.first_token_s,
                "seconds to be ready": ready_s,
            }
            yield Row(f"{name}: seconds to the first token", warm.first_token_s, at_most=2, figures=figures)
            yield Row(f"{name}: replies that changed", warm.text != cold.text, at_most=0, details={"reply": warm.text})


def writing(options: Options) -> Iterator[Row]:
    for mode in options.modes:
        with servers.ours(options, mode, *FLAGS) as saving, servers.ours(options, mode) as plain:
            what = f"the disk cache ({options.model_name}, {mode})"
            yield from kept(what, partial(lap_and_rest, saving), plain.lap, options, at_least=0.97)


def lap_and_rest(server: servers.Server, load: Load, seed: str) -> Lap:
    """A server writes most when it falls idle, and that must not slow the other's lap."""
    lap = server.lap(load, seed)
    time.sleep(3)
    return lap
