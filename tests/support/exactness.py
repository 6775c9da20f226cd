"""Drive any `Runner` with hand-made chunks, and hold every row of its logits against transformers in float32.

harness = Harness(runner, checkpoint_folder, adapters={"name": adapter_folder})  # This allocates the cache.
for scenario in SCENARIOS:
    scenario(harness)
mixed_adapters(harness)
"""

import itertools
import random
import warnings

import attrs
import numpy as np
import torch
import transformers

from openllm.engine.cache.needs import first_place
from openllm.engine.sequence import FREED
from openllm.runners.step import BLOCK_SIZE, Chunk, State
from tests.support.tiny import auto_class_for

NUM_BLOCKS = 96
NUM_STATES = 8


def reference_model(path, adapter=None, *, trust_remote_code=False):
    config = transformers.AutoConfig.from_pretrained(path, trust_remote_code=trust_remote_code)
    eager = {"attn_implementation": "eager", "experts_implementation": "eager"}
    model = auto_class_for(config).from_pretrained(
        path, dtype=torch.float32, trust_remote_code=trust_remote_code, **eager
    )
    if adapter is not None:
        import peft

        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module="peft")
            model = peft.PeftModel.from_pretrained(model, adapter, strict_adapter_check="error")
    return model.eval()


@torch.inference_mode()
def reference_logits(model, tokens, num_prompt_tokens):
    """The logits of one whole pass. Rows line up with the END of `tokens`: an encoder's input has none."""
    if not model.config.is_encoder_decoder:
        return model(input_ids=torch.tensor([tokens])).logits[0, -len(tokens) :].numpy()
    prompt, output = tokens[:num_prompt_tokens], tokens[num_prompt_tokens:]
    generation = model.generation_config
    opening = [
        token for token in (generation.decoder_start_token_id, generation.forced_bos_token_id) if token is not None
    ]
    logits = model(input_ids=torch.tensor([prompt]), decoder_input_ids=torch.tensor([opening + output])).logits
    return logits[0, -len(output) - 1 :].numpy()


@attrs.define
class Sequence:
    id: int
    tokens: list
    num_prompt_tokens: int
    adapter: str | None
    blocks: list = attrs.Factory(list)
    """Each stands for one block in each of the runner's tables."""
    num_computed: int = 0
    state: State | None = None


class Harness:
    """Plays the scheduler. `tolerance` is the largest error allowed, as a share of the spread of a row of logits.

    `references` maps an adapter's name, or None, to a model that stands in for the one loaded from the folders.
    """

    def __init__(self, runner, path, *, adapters=None, tolerance=1e-4, references=None):
        self.runner, self.path, self.tolerance = runner, path, tolerance
        self.adapters = dict(adapters or {})
        self._references = dict(references or {})
        self._expected = {}
        self._ids = itertools.count()
        self._random = random.Random(0)
        # Out of order and reused, so that a runner can rely neither on neighbouring blocks nor on clean ones.
        self._free = self._random.sample(range(NUM_BLOCKS), NUM_BLOCKS)
        windows, _, num_state_blocks, num_recent_blocks = runner.cache_needs
        num_pages, for_states = NUM_BLOCKS * len(windows), NUM_STATES * (num_state_blocks + num_recent_blocks)
        self._free_for_states = self._random.sample(range(num_pages, num_pages + for_states), for_states)
        runner.allocate(num_pages + for_states)

    def new_state(self):
        _, _, *sizes = self.runner.cache_needs
        own, recent = ([self._free_for_states.pop() for _ in range(size)] for size in sizes)
        return State(0, (), own, recent) if own else None

    def reference(self, adapter=None):
        if adapter not in self._references:
            self._references[adapter] = reference_model(self.path, self.adapters[adapter] if adapter else None)
        return self._references[adapter]

    def random_tokens(self, count):
        return [self._random.randrange(3, min(self.runner.vocab_size, 20_000)) for _ in range(count)]

    def sequence(self, num_prompt_tokens, num_output_tokens, adapter=None, prefix=()):
        tokens = [*prefix, *self.random_tokens(num_prompt_tokens + num_output_tokens - len(prefix))]
        return Sequence(next(self._ids), tokens, num_prompt_tokens, adapter)

    def step(self, *work):
        """Run and check one step. Each item is (sequence, tokens to compute, rows of logits wanted)."""
        chunks = [self._chunk(*item) for item in work]
        logits = self.runner.run(chunks)
        assert logits.dtype == np.float32
        assert logits.shape == (sum(chunk.num_logits for chunk in chunks), self.runner.vocab_size)
        rows = iter(logits)
        for (sequence, _, _), chunk in zip(work, chunks, strict=True):
            sequence.num_computed += len(chunk.token_ids)
            sequence.state = chunk.state and chunk.state.after(sequence.num_computed)
            for position in range(sequence.num_computed - chunk.num_logits, sequence.num_computed):
                expected = self.expected(sequence, position)
                error = np.abs(next(rows) - expected).max() / np.ptp(expected)
                assert error <= self.tolerance, f"position {position} (adapter {chunk.adapter}) is off by {error:.2g}"
        logits[:] = np.nan  # The sampler may overwrite them.

    def expected(self, sequence, position):
        key = (sequence.adapter, tuple(sequence.tokens), sequence.num_prompt_tokens)
        if key not in self._expected:
            model = self.reference(sequence.adapter)
            self._expected[key] = reference_logits(model, sequence.tokens, sequence.num_prompt_tokens)
        return self._expected[key][position - len(sequence.tokens)]

    def finish(self, *sequences):
        """Decode the sequences side by side, a token a step, and release them."""
        while running := [sequence for sequence in sequences if sequence.num_computed < len(sequence.tokens)]:
            self.step(*[(sequence, 1, 1) for sequence in running])
        self.release(*sequences)
        self._expected.clear()

    def release(self, *sequences):
        self._free += dict.fromkeys(block for sequence in sequences for block in sequence.blocks)
        for sequence in sequences:
            self.runner.release(sequence.id)
            self._free_for_states += [*sequence.state.next_blocks, *sequence.state.recent] if sequence.state else []
            sequence.blocks, sequence.num_computed, sequence.state = [], 0, None

    def _chunk(self, sequence, num_tokens, num_logits):
        start, end = sequence.num_computed, sequence.num_computed + num_tokens
        assert end <= len(sequence.tokens)
        while len(sequence.blocks) * BLOCK_SIZE < end:
            sequence.blocks.append(self._free.pop())
        if self.reference(sequence.adapter).config.is_encoder_decoder:
            num_logits = min(num_logits, max(0, end - sequence.num_prompt_tokens + 1))
        windows, switch, *_ = self.runner.cache_needs
        first, *others = (
            [
                FREED if place < first_place(window, start) else block + index * NUM_BLOCKS
                for place, block in enumerate(sequence.blocks)
            ]
            for index, window in enumerate(windows)
        )
        chunk = Chunk(sequence.id, sequence.tokens[start:end], start, first, num_logits, sequence.num_prompt_tokens)
        return chunk._replace(
            adapter=sequence.adapter,
            more_blocks=others,
            is_long=len(sequence.tokens) > (switch or np.inf),
            state=sequence.state or self.new_state(),
            previous_ids=sequence.tokens[:start][-BLOCK_SIZE:],
        )


def alone(harness, adapter=None):
    sequence = harness.sequence(30, 4, adapter)
    harness.step((sequence, 30, 30))
    harness.finish(sequence)


def batched(harness, adapter=None):
    """Prompts of very different lengths in one step, and a newcomer's between others' decode steps."""
    one, short, twin, long, late = (harness.sequence(length, 3, adapter) for length in (1, 16, 16, 150, 21))
    harness.step((short, 16, 1), (one, 1, 1), (long, 150, 2), (twin, 16, 3))
    harness.step((long, 1, 1), (late, 21, 1), (one, 1, 1), (short, 1, 1))
    harness.finish(one, long, short, late, twin)


def chunked(harness, adapter=None):
    """Cuts on and off the blocks' edges, and a step that wants no logits at all."""
    sequence, other = harness.sequence(53, 2, adapter), harness.sequence(9, 2, adapter)
    harness.step((sequence, 7, 0))
    harness.step((other, 4, 0), (sequence, 9, 9))
    harness.step((sequence, 1, 0), (other, 5, 1))
    harness.step((sequence, 36, 5), (other, 1, 1))
    harness.finish(sequence, other)


def prefix_hit(harness, adapter=None):
    """Two sequences start on a third's blocks. One that is not paged computes the same prefix for itself."""
    num_shared = 2 * BLOCK_SIZE
    first = harness.sequence(num_shared + 6, 2, adapter)
    harness.step((first, num_shared + 6, 1))
    others = [harness.sequence(num_shared + extra, 2, adapter, first.tokens[:num_shared]) for extra in (1, 11)]
    if harness.runner.is_paged(adapter):
        for other in others:
            other.blocks, other.num_computed = first.blocks[:2], num_shared
            if first.state:
                other.state = harness.new_state()._replace(position=num_shared, blocks=first.state.blocks)
    harness.step((first, 1, 1), *[(other, other.num_prompt_tokens - other.num_computed, 1) for other in others])
    harness.finish(first, *others)


def preemption(harness, adapter=None):
    """A sequence loses its blocks to another, and is computed again, prompt and output in one chunk."""
    victim, thief = harness.sequence(18, 5, adapter), harness.sequence(20, 2, adapter)
    harness.step((victim, 18, 1))
    harness.step((victim, 1, 1))
    harness.release(victim)
    harness.step((thief, 20, 1))
    harness.step((victim, 10, 0))
    harness.step((thief, 1, 1), (victim, 10, 1))
    harness.finish(victim, thief)


def stepping_back(harness, adapter=None):
    """Guesses are rejected, and other tokens take their places. They reach into a new block, if a runner allows it."""
    length = 26 if harness.runner.cache_needs.state_blocks else 29
    sequence, other = harness.sequence(length, 6, adapter), harness.sequence(5, 6, adapter)
    harness.step((sequence, length, 1), (other, 5, 1))
    for num_kept, num_tokens in ((2, 5), (1, 4)):
        harness.step((other, 1, 1), (sequence, num_tokens, num_tokens))
        sequence.num_computed -= num_tokens - num_kept
        sequence.tokens = sequence.tokens[: sequence.num_computed] + harness.random_tokens(4)
    harness.finish(sequence, other)


def mixed_adapters(harness):
    """Every adapter and the base, twice each and interleaved, on one prompt."""
    names = [None, *harness.adapters]
    prompt = harness.random_tokens(35)
    sequences = [harness.sequence(35, 2, name, prompt) for name in names * 2]
    base = harness.expected(sequences[0], 34)
    for sequence in sequences[1 : len(names)]:
        change = np.abs(harness.expected(sequence, 34) - base).max() / np.ptp(base)
        assert change > 3 * harness.tolerance, f"adapter {sequence.adapter} changes too little to be tested"
    harness.step(*[(sequence, 20, index % 3) for index, sequence in enumerate(sequences)])
    harness.step(*[(sequence, 15, 1) for sequence in reversed(sequences)])
    harness.finish(*sequences)


SCENARIOS = (alone, batched, chunked, prefix_hit, preemption, stepping_back)
