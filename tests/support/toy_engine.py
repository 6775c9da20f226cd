"""A model small enough to run thousands of steps, whose logits depend on every slot that its block table names."""

import itertools
import zlib
from collections import defaultdict

import numpy as np

from openllm.engine.cache.blocks import BlockPool
from openllm.engine.cache.cache import Cache
from openllm.engine.cache.needs import with_draft
from openllm.engine.engine import Engine
from openllm.engine.job import Job
from openllm.engine.sampling.continuation import Continuation
from openllm.engine.sampling.sampler import Sampler
from openllm.engine.speculation.draft import Drafter
from openllm.engine.speculation.speculator import Speculator
from openllm.runners.step import BLOCK_SIZE, CacheNeeds
from openllm_core.backend import Request
from openllm_core.generation import GenerationConfig

VOCAB_SIZE = 12
_NOISE = np.random.default_rng(0).normal(size=(1009, VOCAB_SIZE)).astype(np.float32)


def _fold(state, token_id):
    return (state * 1_000_003 + token_id + 1) % (2**61 - 1)


def _root(adapter):
    return zlib.crc32(repr(adapter).encode())


def _logits(state, last_id, pull):
    """Noise from the whole prefix, and a pull towards counting upwards, which makes guessing pay."""
    row = _NOISE[state % len(_NOISE)].copy()
    row[(last_id + 1) % VOCAB_SIZE] += pull
    return row


def toy_logits(token_ids, adapter=None, pull=2.0):
    state = _root(adapter)
    for token_id in token_ids:
        state = _fold(state, token_id)
    return _logits(state, token_ids[-1], pull)


class ToyRunner:
    """Each slot holds a digest of its token and all before it, as real keys and values do."""

    vocab_size = VOCAB_SIZE
    context_length = 100_000
    block_bytes = 1
    image_reader = None

    def __init__(self, pull=2.0, strict=True, windows=(None,), rope_switch=None, state_blocks=0):
        self.cache_needs = CacheNeeds(windows, rope_switch, state_blocks, min(state_blocks, 2))
        self.pull, self.strict = pull, strict
        self.slots = defaultdict(lambda: (0, 0))
        self.steps = []
        self.live = set()
        self.before_step = lambda chunks: None
        self.closed = False

    @property
    def num_computed(self):
        return sum(len(chunk.token_ids) for chunks in self.steps for chunk in chunks)

    def run(self, chunks):
        self.before_step(chunks)
        self.steps.append(chunks)
        rows, written = [], set()
        for chunk in chunks:
            self.live.add(chunk.sequence_id)
            tables = zip(self.cache_needs.windows, (chunk.blocks, *chunk.more_blocks), strict=False)
            by_table = [self._run_table(chunk, index, *table, written) for index, table in enumerate(tables)]
            assert not self.strict or by_table.count(by_table[0]) == len(by_table), "the tables hold different prefixes"
            if self.strict and self.cache_needs.state_blocks:
                assert self._run_state(chunk, written) == by_table[0], "the state is of another prefix"
            wanted = list(zip(by_table[0], chunk.token_ids, strict=True))[len(chunk.token_ids) - chunk.num_logits :]
            rows += [_logits(state, token_id, self.pull) for state, token_id in wanted]
        return np.array(rows, np.float32).reshape(-1, VOCAB_SIZE)

    def _run_table(self, chunk, table, window, blocks, written):
        """The state after each of the chunk's tokens. A window reaches back one token at least, to its state."""
        oldest, end = max(0, chunk.start - window + 1) if window else 0, chunk.start + len(chunk.token_ids)
        places = {position: (blocks[position // BLOCK_SIZE], position % BLOCK_SIZE) for position in range(oldest, end)}
        assert min(places.values())[0] >= 0, "a block within the window was freed"
        state, states = _root(chunk.adapter), []
        for position in range(oldest, chunk.start):
            token_id, stored, *kind = self.slots[places[position]]
            assert not self.strict or kind == [table, chunk.is_long], "a slot is of another table or another RoPE"
            is_first_seen = position == oldest > 0
            assert not self.strict or is_first_seen or stored == _fold(state, token_id), "a slot holds another prefix"
            state = stored
        for position, token_id in enumerate(chunk.token_ids, chunk.start):
            assert not self.strict or places[position] not in written, "two sequences write one slot"
            assert not self.strict or chunk.is_long or position < (self.cache_needs.rope_switch or np.inf)
            written.add(places[position])
            states.append(state := _fold(state, token_id))
            self.slots[places[position]] = token_id, state, table, chunk.is_long
        return states

    def _run_state(self, chunk, written):
        """Every block of a state holds its digest, in all slots, so that any other use of one shows."""
        position, blocks, next_blocks, recent = chunk.state
        assert position <= chunk.start <= position + BLOCK_SIZE
        assert bool(blocks) == bool(position)

        def read(blocks, slots, kind):
            (stored,) = {self.slots[block, slot] for block in blocks for slot in slots}
            assert stored[2:] == (kind, chunk.is_long), "a block of the state holds something else"
            return stored[:2]

        def write(blocks, slots, *value):
            for place in itertools.product(blocks, slots):
                assert place not in written, "two sequences write one slot"
                self.slots[place] = *value, chunk.is_long

        at, state = read(blocks, range(BLOCK_SIZE), "state") if position else (0, _root(chunk.adapter))
        assert at == position
        earlier = [read(recent, [slot], "recent")[0] for slot in range(chunk.start - position)]
        assert len(chunk.previous_ids) == min(chunk.start, BLOCK_SIZE)
        assert chunk.previous_ids[len(chunk.previous_ids) - len(earlier) :] == earlier
        states = []
        for at, token_id in enumerate([*earlier, *chunk.token_ids], position):
            if at > position and at % BLOCK_SIZE == 0:
                write(next_blocks, range(BLOCK_SIZE), at, state, "state")
            write(recent, [at % BLOCK_SIZE], token_id, 0, "recent")
            states.append(state := _fold(state, token_id))
        written.update(itertools.product([*next_blocks, *recent], range(BLOCK_SIZE)))
        return states[len(earlier) :]

    def release(self, sequence_id):
        self.live.discard(sequence_id)

    def close(self):
        self.closed = True


class ToyDisk:
    """Keeps a toy runner's blocks in the dict `files`, at once. A file that is None is damaged."""

    def __init__(self, pool, runner, files):
        self.pool, self.slots, self.files = pool, runner.slots, files
        self.has = files.__contains__
        self.users = set()

    def read(self, key, blocks):
        stored = self.files.get(key)
        for index, place in enumerate(itertools.product(blocks, range(BLOCK_SIZE))):
            self.slots[place] = stored[index] if stored else (0, 0, "damaged", False)
        return bool(stored)

    def discard(self, entries):
        for entry in entries:
            self.files.pop(entry.key, None)

    def yield_to(self, user):
        self.users.add(id(user))

    def go_on(self, user):
        self.users.discard(id(user))

    def save(self, entries, used_ns):
        for key, *_ in entries:
            if key not in self.files and (blocks := self.pool.find(key)):
                self.files[key] = [self.slots[place] for place in itertools.product(blocks, range(BLOCK_SIZE))]


def toy_engine(
    runner=None,
    *,
    num_blocks=1000,
    max_cached=None,
    max_num_seqs=64,
    prompt_lookup=False,
    draft=None,
    disk=None,
    max_encoded_bytes=2**20,
):
    drafter = draft and Drafter(draft, VOCAB_SIZE, cost=0.05)
    speculator = Speculator(prompt_lookup=prompt_lookup, drafter=drafter)
    speculator.pricing.observe = lambda *args: None  # or the clock would decide what a test covers
    runner = runner or ToyRunner()
    pool = BlockPool(
        num_blocks, max_cached, with_draft(runner.cache_needs, draft.cache_needs) if draft else runner.cache_needs
    )
    cache = Cache(pool, None if disk is None else ToyDisk(pool, runner, disk))
    return Engine(runner, cache, max_num_seqs, speculator, max_encoded_bytes)


def toy_job(prompt, adapter=None, *, paged=True, marks=(), marked_token=None, **fields):
    config = GenerationConfig(**{"max_new_tokens": 8, "seed": 0} | fields)
    request = Request(
        id="toy", token_ids=list(prompt), config=config, adapter=adapter, marks=marks, marked_token=marked_token
    )
    return Job(request, salt=repr(adapter).encode() if paged else None)


def run_to_end(engine, *jobs):
    """Return each job's events."""
    events = defaultdict(list)
    for job in jobs:
        engine.add(job)
    while not engine.is_idle:
        for outcome in engine.step():
            assert outcome.error is None
            events[outcome.job] += outcome.events
    return [events[job] for job in jobs]


def sample_without_engine(request, index, pull=2.0, seen=None):
    """`seen` is what the model reads in place of the prompt."""
    tokens = list(seen or request.token_ids)
    continuation, sampler = Continuation(request.config, list(request.token_ids)), Sampler(request.config, index)
    while True:
        tokens.append(sampler.sample(continuation.adjusted(toy_logits(tokens, request.adapter, pull))))
        if continuation.append(tokens[-1]):
            return tokens[len(request.token_ids) :]
