"""The ggml backend's slots under the real scheduler, over a model of llama.cpp's cache that holds it to its rules."""

import random

import numpy as np
import pytest

from openllm.backends.ggml.slots import TO_THE_END, Slots
from openllm.runners.step import BLOCK_SIZE, CacheNeeds
from tests.support.backends import outputs_of
from tests.support.toy_engine import VOCAB_SIZE, run_to_end, toy_engine, toy_job, toy_logits


class CellRunner:
    """Each cell is a list of its token and all before it, and is shared by identity."""

    cache_needs = CacheNeeds()
    image_reader = None

    def __init__(self, num_slots, num_cells, keeps_finished):
        self.cells = [{} for _ in range(num_slots)]
        self.num_cells = num_cells
        self.slots = Slots(self, num_slots, keeps_finished=keeps_finished)
        self.num_recomputed = self.num_shared = 0

    def drop(self, slot, start, end):
        end = float("inf") if end == TO_THE_END else end
        self.cells[slot] = {
            position: cell for position, cell in self.cells[slot].items() if not start <= position < end
        }

    def share(self, source, target, start, end):
        self.num_shared += end - start
        self.cells[target] |= {position: self.cells[source][position] for position in range(start, end)}

    def compute(self, slot, token_ids, start):
        self.num_recomputed += len(token_ids)
        self._write(slot, token_ids, start)

    def run(self, chunks):
        rows, slots = [], [self.slots.prepare(chunk) for chunk in chunks]
        for slot, chunk in zip(slots, chunks, strict=True):
            tokens = self._write(slot, chunk.token_ids, chunk.start)
            rows += [toy_logits(tokens[: len(tokens) - back]) for back in reversed(range(chunk.num_logits))]
        return np.array(rows, np.float32).reshape(-1, VOCAB_SIZE)

    def release(self, sequence_id):
        self.slots.release(sequence_id)

    def _write(self, slot, token_ids, start):
        cells = self.cells[slot]
        assert sorted(cells) == list(range(start))
        tokens = [cells[position][-1] for position in range(start)]
        assert all(cells[position] == tokens[: position + 1] for position in range(start))
        for position, token_id in enumerate(token_ids, start):
            tokens.append(token_id)
            cells[position] = tokens.copy()
        assert len({id(cell) for cells in self.cells for cell in cells.values()}) <= self.num_cells
        return tokens


def text(length, seed):
    return random.Random(seed).choices(range(VOCAB_SIZE), k=length)


@pytest.mark.parametrize("seed", range(40))
def test_every_sequence_sees_its_own_prefix_and_the_cells_suffice(seed):
    rng = random.Random(seed)
    max_num_seqs, num_blocks, is_paged = rng.choice([1, 3, 8]), rng.choice([8, 12, 40]), rng.random() < 0.85
    runner = CellRunner(max_num_seqs + rng.choice([0, 1, 8]), num_blocks * BLOCK_SIZE, is_paged)
    engine = toy_engine(runner, num_blocks=num_blocks, max_num_seqs=max_num_seqs, prompt_lookup=True)
    for _ in range(3):
        wishes = [
            (
                text(rng.choice([0, 20, 70]), rng.randrange(2)) + text(rng.randint(1, 20), rng.randrange(3)),
                {"max_new_tokens": rng.randint(1, 24)}
                | rng.choice([{}, {"temperature": 0}, {"n": 2}, {"num_beams": 2}]),
            )
            for _ in range(4)
        ]
        ours = run_to_end(engine, *(toy_job(prompt, paged=is_paged, **fields) for prompt, fields in wishes))
        expected = run_to_end(toy_engine(), *(toy_job(prompt, **fields) for prompt, fields in wishes))
        assert list(map(outputs_of, ours)) == list(map(outputs_of, expected))


@pytest.mark.parametrize(("num_slots", "shared", "recomputed"), [(3, 32, 0), (1, 0, 32)])
def test_a_cached_prefix_is_shared_while_a_slot_keeps_it_and_else_computed_again(num_slots, shared, recomputed):
    runner = CellRunner(num_slots, 1000, keeps_finished=True)
    engine = toy_engine(runner, max_num_seqs=1)
    for seed in (0, 1, 0):
        run_to_end(engine, toy_job(text(40, seed)))
    assert (runner.num_shared, runner.num_recomputed) == (shared, recomputed)
