"""Images in the scheduler and the caches, with a toy model that reads each encoded row as a token of its own."""

import random
from collections import Counter, defaultdict

import numpy as np
import pytest

from openllm.engine.cache.needs import blocks_for, blocks_needed, with_draft, with_wholes
from openllm.engine.job import Job
from openllm.engine.pacing import ends_within, image_seconds
from openllm.engine.sampling.sampler import logprobs_at
from openllm.runners.step import PlacedImage
from openllm_core.backend import PromptImage, Request
from openllm_core.generation import GenerationConfig
from tests.engine.test_scheduling import check_accounting, finishing_order, text
from tests.support.backends import outputs_of
from tests.support.toy_engine import ToyRunner, run_to_end, sample_without_engine, toy_engine, toy_job, toy_logits

SLOT, EDGE = 3, 4
BROKEN = 13


def rows_of(image):
    return 1000 * image.source.inputs["name"] + np.arange(len(image.slots))


def seen(token_ids, images, start=0, rows_of=rows_of):
    token_ids = list(token_ids)
    for image in images:
        for index, slot in enumerate(image.slots):
            if start <= slot < start + len(token_ids):
                token_ids[slot - start] = int(rows_of(image)[index])
    return token_ids


class ToySeeingRunner(ToyRunner):
    def __init__(self, num_pieces=3, **options):
        super().__init__(**options)
        self.image_reader = self
        self.num_pieces = num_pieces
        self.encoded, self.under_way = Counter(), Counter()

    def run(self, chunks):
        assert not any(self._wholes(chunk) for chunk in chunks)
        return super().run([self._as_seen(chunk) for chunk in chunks])

    def encode(self, image, adapter):
        yield from self._pieces("encode")
        if image.source.inputs["name"] == BROKEN:
            raise RuntimeError("a broken image")
        self.encoded[image.source.inputs["name"]] += 1
        return rows_of(image)

    def read(self, chunk):
        wholes, end = self._wholes(chunk), chunk.start + len(chunk.token_ids)
        assert wholes
        assert all(chunk.start <= whole.start and whole.stop <= end for whole in wholes), "it ends inside an image"
        yield from self._pieces("read")
        logits = super().run([self._as_seen(chunk)])
        while len(logits) > 20:
            yield logits[:20]
            logits = logits[20:]
        return logits

    def _pieces(self, kind):
        assert self.under_way[kind] < {"encode": 2, "read": 1}[kind]
        self.under_way[kind] += 1
        try:
            yield from [None] * self.num_pieces
        finally:
            self.under_way[kind] -= 1

    def _wholes(self, chunk):
        positions = set(range(chunk.start, chunk.start + len(chunk.token_ids)))
        return [image.whole for image in chunk.images if positions.intersection(image.whole)]

    def _as_seen(self, chunk):
        return chunk._replace(
            token_ids=seen(chunk.token_ids, chunk.images, chunk.start, lambda each: chunk.encoded[each.source.digest]),
            previous_ids=seen(chunk.previous_ids, chunk.images, chunk.start - len(chunk.previous_ids)),
        )


def image_job(*parts, both_ways=False, paged=True, cache_salt=b"", adapter=None, **fields):
    """A part is a list of tokens, or an image's name and its number of slots."""
    token_ids, images = [], []
    for part in parts:
        if isinstance(part, list):
            token_ids += part
            continue
        (name, count), start = part, len(token_ids)
        token_ids += [EDGE, *[SLOT] * count]
        place = {"start": start, "end": len(token_ids), "placeholder": [SLOT], "picture": list}
        source = PromptImage(digest=repr(part).encode(), inputs={"name": name}, **place)
        slots = range(start + 1, len(token_ids))
        images.append(PlacedImage(source, slots, slots if both_ways else range(0)))
    if not paged:
        images = [image._replace(whole=range(len(token_ids))) for image in images]
    config = GenerationConfig(**{"max_new_tokens": 8, "seed": 0} | fields)
    request = Request(id="toy", token_ids=token_ids, config=config, cache_salt=cache_salt, adapter=adapter)
    job = Job(request, salt=repr(adapter).encode() if paged else None, images=images)
    job.images = images
    return job


def expected_outputs(job):
    request = job.request
    if request.config.num_beams > 1:
        return outputs_of(*run_to_end(toy_engine(ToySeeingRunner()), Job(request, images=job.images)))
    read = seen(request.token_ids, job.images)
    return [sample_without_engine(request, index, seen=read) for index in range(request.config.n)]


@pytest.fixture(autouse=True)
def one_piece_a_spell(monkeypatch):
    monkeypatch.setattr("openllm.engine.engine.image_seconds", lambda step_seconds: 0.0)


def random_job(rng, both_ways):
    parts = [text(rng.choice([0, 5, 32]))]
    for _ in range(rng.choice([0, 1, 1, 2])):
        parts += [(rng.choice([1, 1, 1, 2, 2, 2, BROKEN]), rng.choice([1, 20, 45])), text(rng.choice([0, 2]))]
    parts.append(text(rng.choice([0, 1, 9, 20]) or int(len(parts) == 1), seed=rng.randrange(2)))
    fields = {"max_new_tokens": rng.randint(1, 20), "temperature": rng.choice([0, 1])}
    fields |= rng.choice([{}, {}, {"n": 3}, {"num_beams": 2}, {"repetition_penalty": 1.2}])
    fields |= rng.choice([{}, {}, {"prompt_logprobs": 1}])
    scope = {"cache_salt": rng.choice([b"", b"", b"x"]), "adapter": rng.choice([None, None, "a"])}
    return image_job(*parts, both_ways=both_ways, paged=rng.random() < 0.9, **scope, **fields)


@pytest.mark.parametrize("seed", range(100))
def test_every_request_sees_its_own_images_whatever_happens_around_it(seed):
    rng = random.Random(seed)
    windows = rng.choice([(None,), (None, 2), (None, 17, 17), (33,)])
    runner = ToySeeingRunner(
        rng.choice([0, 3]), windows=windows, state_blocks=rng.choice([0, 0, 2]), rope_switch=rng.choice([None, 70])
    )
    draft = rng.choice([None, ToyRunner(strict=False, windows=windows)])
    needs = with_draft(runner.cache_needs, draft.cache_needs) if draft else runner.cache_needs
    arriving = [random_job(rng, both_ways=seed % 2) for _ in range(8)]
    least = max(
        blocks_needed(with_wholes(needs, job.images), blocks_for(len(job.request.token_ids) + 20)) for job in arriving
    )
    max_num_seqs, max_bytes = rng.choice([1, 3, 64]), rng.choice([0, 500, 2**20])
    engine = toy_engine(
        runner,
        num_blocks=least + rng.choice([0, 1, 6, 200]),
        max_cached=rng.choice([None, None, 3]),
        max_num_seqs=max_num_seqs,
        prompt_lookup=True,
        draft=draft,
        disk=rng.choice([None, {}]),
        max_encoded_bytes=max_bytes,
    )
    engine._pacer.prefill_budget = lambda decode_work: rng.choice([4, 20, 50, 512])
    jobs, events, stopped, failed = [], defaultdict(list), set(), set()
    for _ in range(20_000):
        while arriving and (engine.is_idle or rng.random() < 0.2):
            jobs.append(arriving.pop())
            engine.add(jobs[-1])
        if engine.is_idle:
            break
        for job, new_events, error in engine.step():
            events[job] += new_events
            if error:
                assert "a broken image" in str(error)
                failed.add(job)
        if rng.random() < 0.015:
            stopped.add(job := rng.choice(jobs))
            engine.stop(job)
        check_accounting(engine.scheduler, max_num_seqs)
        assert engine.encodings.num_bytes <= max(max_bytes, 45 * 8)
    assert engine.is_idle, "no progress"
    assert (engine.scheduler.pool.num_used, runner.live, +runner.under_way) == (0, set(), {})
    assert not engine.encodings.is_busy
    for job in jobs:
        is_broken = any(image.source.inputs["name"] == BROKEN for image in job.images)
        assert (job in failed) == is_broken or (is_broken and job in stopped)
        if not is_broken:
            check_result(job, events[job], job in stopped)


def check_result(job, events, is_stopped):
    prompt = job.request.token_ids
    for index, tokens in enumerate(expected_outputs(job)):
        got = [token_id for event in events if event.index == index for token_id in event.token_ids]
        assert got == (tokens[: len(got)] if is_stopped else tokens)
    if events and job.request.config.prompt_logprobs:
        read, adapter = seen(prompt, job.images), job.request.adapter
        scores = [logprobs_at(toy_logits(read[:i], adapter), prompt[i], 1) for i in range(1, len(prompt))]
        assert events[0].prompt_logprobs == [None, *scores]


@pytest.mark.parametrize(
    ("options", "both_ways", "num_cached"),
    [({}, False, 128), ({"windows": (None, 20)}, False, 128), ({"state_blocks": 2}, False, 128), ({}, True, 32)],
)
def test_a_second_question_encodes_nothing_though_the_image_ends_within_a_block(options, both_ways, num_cached):
    runner = ToySeeingRunner(**options)
    engine = toy_engine(runner)
    for seed in (1, 2):
        job = image_job(text(35), (1, 100), text(60, seed), both_ways=both_ways)
        (events,) = run_to_end(engine, job)
        assert outputs_of(events) == expected_outputs(job)
    assert (runner.encoded, events[0].num_cached_tokens) == ({1: 1}, num_cached)


@pytest.mark.parametrize("both_ways", [False, True])
def test_an_image_within_a_prefix_from_the_disk_is_not_encoded(both_ways):
    files, runners = {}, [ToySeeingRunner(), ToySeeingRunner()]
    for runner in runners:
        run_to_end(toy_engine(runner, disk=files), image_job(text(5), (1, 100), text(30), both_ways=both_ways))
    assert [runner.encoded for runner in runners] == [{1: 1}, {}]


@pytest.mark.parametrize(
    ("name", "options", "encoded", "num_cached"),
    [(1, {}, {1: 1}, 96), (2, {}, {1: 1, 2: 1}, 32), (1, {"cache_salt": b"x"}, {1: 2}, 0)],
)
def test_who_shares_an_image_and_the_text_before_it(name, options, encoded, num_cached):
    runner = ToySeeingRunner()
    engine = toy_engine(runner)
    run_to_end(engine, image_job(text(40), (1, 50), text(10)))
    (events,) = run_to_end(engine, image_job(text(40), (name, 50), text(10), **options))
    assert (runner.encoded, events[0].num_cached_tokens) == (encoded, num_cached)


@pytest.mark.parametrize("both_ways", [False, True])
@pytest.mark.parametrize("fields", [{"n": 5}, {"num_beams": 3}, {"prompt_logprobs": 0}])
def test_the_sequences_of_a_request_encode_once_even_with_no_room_for_encoded_images(fields, both_ways):
    runner = ToySeeingRunner()
    engine = toy_engine(runner, max_num_seqs=2, max_encoded_bytes=0)
    run_to_end(engine, image_job(text(5), (1, 60), text(3), both_ways=both_ways, **fields))
    assert runner.encoded == {1: 1}


@pytest.mark.parametrize("options", [{}, {"state_blocks": 2}])
def test_a_short_text_with_the_same_start_does_not_wait_for_an_image(options):
    jobs = {"image": image_job(text(66), (1, 20), text(3), both_ways=not options), "text": toy_job(text(64) + [1] * 60)}
    assert finishing_order(toy_engine(ToySeeingRunner(50, **options)), **jobs) == ["text", "image"]


@pytest.mark.parametrize(("num_slots", "order"), [(20, ["second", "first"]), (150, ["first", "second"])])
def test_only_a_much_smaller_image_overtakes_a_large_one(num_slots, order):
    runner = ToySeeingRunner(0)

    def encode(image, adapter):
        yield from [None] * len(image.slots)
        ended.append(image.source.inputs["name"])
        return rows_of(image)

    runner.encode, ended = encode, []
    run_to_end(toy_engine(runner), image_job((1, 200), [1]), image_job((2, num_slots), [1]))
    assert [{1: "first", 2: "second"}[name] for name in ended] == order


def test_a_stream_gets_a_token_after_each_spell_of_encoding_and_of_reading():
    engine = toy_engine(ToySeeingRunner(30))
    stream, job = toy_job([1], max_new_tokens=1000), image_job((1, 600), [1], both_ways=True, max_new_tokens=1)
    engine.add(stream)
    engine.add(job)
    served = []
    while not job.is_done:
        served.append(any(outcome.job is stream and outcome.events for outcome in engine.step()))
    assert len(served) > 120
    assert all(served[::2])


@pytest.mark.parametrize(("num_steps", "kind"), [(4, "encode"), (30, "read")])
def test_an_abort_ends_the_work_on_an_image_unless_another_request_waits_for_it(num_steps, kind):
    runner = ToySeeingRunner(10)
    engine = toy_engine(runner)
    first, second = (image_job((1, 40), [1], both_ways=True) for _ in range(2))
    engine.add(first)
    engine.add(second)
    for _ in range(num_steps):
        engine.step()
    assert +runner.under_way == {kind: 1}
    engine.stop(first)
    assert runner.under_way["encode"] == (kind == "encode")
    engine.stop(second)
    assert (+runner.under_way, engine.scheduler.pool.num_used) == ({}, 0)


def test_a_spell_ends_with_the_piece_in_which_its_time_runs_out():
    pieces = iter([None] * 3)
    assert not ends_within(pieces, 0)
    assert len(list(pieces)) == 2
    assert ends_within(iter([None] * 3), 1000)
    assert [image_seconds(seconds) for seconds in (0, 0.125, 0.3, 2)] == [0.25, 0.125, 0.15, 0.25]
