"""Who shares a batch, and what happens to the rest when one request leaves or fails."""

import asyncio
import itertools
import random
import threading

import pytest

from openllm.embedding.batcher import MAX_WAITING_INPUTS, Batcher
from openllm.embedding.transformer import Input
from openllm.lanes import in_lane
from openllm.turns import Turn
from openllm_core.exceptions import GenerationError, OverloadedError


class GatedModel:
    """Holds its first batch until told, so that a test can queue requests behind it. A result is the first token."""

    def __init__(self, is_padded=True):
        self.batches, self.busy, self.go = [], threading.Event(), threading.Event()
        self.batcher = Batcher(self.compute, max_batch_tokens=100, is_padded=is_padded)

    def compute(self, batch):
        self.busy.set()
        assert self.go.wait(60)
        yield
        self.batches.append([item.token_ids[0] for item in batch])
        if -1 in self.batches[-1]:
            raise RuntimeError("broken")
        return self.batches[-1]

    async def run(self, request):
        inputs = [Input([token] * length) for token, length in request]
        results = await self.batcher.run([1] * len(inputs), inputs.__getitem__)
        return [result for _, result in results]

    async def queue(self, *requests):
        """Each request is a list of (token, length)."""
        tasks = []
        for request in ([(0, 1)], *requests):
            tasks.append(asyncio.create_task(self.run(request)))
            await asyncio.to_thread(self.busy.wait)
            await in_lane(len(request), lambda: None, road="encoders")  # behind its encoding
            await asyncio.sleep(0)
        return tasks[1:]

    async def finish(self, tasks):
        self.go.set()
        return await asyncio.gather(*tasks, return_exceptions=True)


def run(*requests, is_padded=True):
    async def main():
        return await model.finish(await model.queue(*requests))

    model = GatedModel(is_padded)
    return asyncio.run(main()), model.batches[1:]


def test_inputs_of_like_length_share_a_batch_across_requests():
    results, batches = run([(1, 5), (2, 40)], [(3, 38)], [(4, 5), (5, 4)])
    assert results == [[1, 2], [3], [4, 5]]
    assert sorted(map(sorted, batches)) == [[1, 4, 5], [2, 3]]


def test_a_small_request_does_not_wait_for_all_of_a_large_one():
    _, batches = run([(1, 50)] * 20, [(2, 3)])
    assert batches[:3] == [[1, 1], [2], [1, 1]]


def test_without_padding_inputs_of_any_lengths_fill_a_batch():
    _, batches = run([(1, 60), (2, 50), (3, 30), (4, 5)], [(5, 5)], is_padded=False)
    assert batches == [[1, 4, 3, 5], [2]]


@pytest.mark.parametrize("seed", range(10))
def test_without_padding_each_input_is_computed_once_and_no_request_waits_for_all_of_another(seed):
    generator, tokens = random.Random(seed), itertools.count(1)
    requests = [[(next(tokens), generator.randint(1, 120)) for _ in range(size)] for size in (40, 1, 7, 2)]
    results, batches = run(*requests, is_padded=False)
    lengths = dict(itertools.chain(*requests))
    assert results == [[token for token, _ in request] for request in requests]
    assert sorted(itertools.chain(*batches)) == sorted(lengths)
    assert all(len(batch) == 1 or sum(map(lengths.get, batch)) <= 100 for batch in batches)
    assert all(set(result) & set(itertools.chain(*batches[: len(requests)])) for result in results)


def test_each_piece_of_a_batch_waits_for_its_turn_and_a_hang_up_ends_it(monkeypatch):
    def compute(batch):
        try:
            while True:
                events.append("piece")
                if len(events) == 6:
                    has_begun.set()
                    assert has_left.wait(60)
                yield
        finally:
            has_ended.set()

    async def main():
        task = asyncio.create_task(Batcher(compute, 100, is_padded=False).run([1], lambda part: [Input([1])]))
        await asyncio.to_thread(has_begun.wait)
        task.cancel()
        await asyncio.wait([task])

    events, (has_begun, has_left, has_ended) = [], (threading.Event() for _ in range(3))
    monkeypatch.setattr(Turn, "take", lambda self: events.append("turn"))
    asyncio.run(main())
    has_left.set()
    assert has_ended.wait(60)
    assert events == ["turn", "piece"] * 3


def test_an_input_larger_than_a_batch_runs_alone():
    assert run([(1, 500), (2, 500)]) == ([[1, 2]], [[1], [2]])


def test_a_failure_ends_only_the_requests_in_its_batch():
    (failed, fine), batches = run([(-1, 50), (-1, 50), (1, 20)], [(2, 5)])
    assert isinstance(failed, GenerationError)
    assert fine == [2]
    assert batches == [[-1, -1], [2]]


def test_a_cancelled_request_is_not_computed():
    async def main():
        gone, kept = await model.queue([(1, 5)], [(2, 5)])
        gone.cancel()
        await asyncio.wait([gone])
        return await model.finish([kept])

    model = GatedModel()
    assert asyncio.run(main()) == [[2]]
    assert model.batches[1:] == [[2]]


def test_a_full_queue_refuses_large_requests_and_then_recovers():
    async def main():
        tasks = await model.queue([(1, 1)] * MAX_WAITING_INPUTS)
        with pytest.raises(OverloadedError):
            await model.run([(2, 1)] * 17)
        small = asyncio.create_task(model.run([(3, 1)]))
        assert (await model.finish([*tasks, small]))[-1] == [3]
        return await model.run([(2, 1)] * 17)

    model = GatedModel()
    assert asyncio.run(main()) == [2] * 17


def test_a_large_request_is_encoded_in_slices_and_a_hang_up_drops_the_rest():
    async def main():
        task = asyncio.create_task(model.batcher.run([3000] * 2048, encode))
        await asyncio.to_thread(has_begun.wait)
        assert await model.run([(2, 1)]) == [2]  # while the large one holds its thread
        assert await in_lane(33_000, lambda: "a prompt") == "a prompt"
        task.cancel()
        await asyncio.wait([task])
        may_end.set()
        await in_lane(33_000, lambda: None, road="encoders")

    def encode(part):
        parts.append(part)
        has_begun.set()
        assert may_end.wait(60)
        return [Input([1])] * (part.stop - part.start)

    model, parts, has_begun, may_end = GatedModel(), [], threading.Event(), threading.Event()
    model.go.set()
    asyncio.run(main())
    assert parts == [slice(0, 11)]
    assert model.batches == [[2]]
