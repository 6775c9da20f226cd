"""What a model that loaded must still do, however it was spoilt."""

import random

from openllm.runners.step import Runner, lone_chunk


def run_one_step(runner: Runner, rng: random.Random, adapter: str | None = None) -> None:
    """It closes the runner."""
    tokens = [rng.randrange(runner.vocab_size) for _ in range(min(20, runner.context_length))]
    chunk, num_blocks = lone_chunk(runner.cache_needs, tokens, 1)
    runner.allocate(num_blocks)
    assert runner.run([chunk._replace(adapter=adapter)]).shape == (1, runner.vocab_size)
    runner.close()
