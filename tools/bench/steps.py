"""Steps for a runner that is driven without the engine."""

from collections.abc import Sequence

from openllm.engine.cache.windows import blocks_for
from openllm.runners.step import Chunk, Runner


def allocate(runner: Runner, num_tokens: int) -> None:
    runner.allocate(blocks_for(num_tokens) * len(runner.cache_needs.windows))


def whole_prompt(runner: Runner, token_ids: Sequence[int], num_logits: int) -> list[Chunk]:
    size, (windows, switch) = blocks_for(len(token_ids)), runner.cache_needs
    first, *others = (range(table * size, (table + 1) * size) for table in range(len(windows)))
    is_long = switch is not None and len(token_ids) > switch
    return [Chunk(0, token_ids, 0, first, num_logits, len(token_ids), more_blocks=others, is_long=is_long)]
