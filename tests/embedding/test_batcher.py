"""Who shares a batch, and what happens to the rest when one request leaves or fails."""

import asyncio
import threading

import pytest

from openllm.embedding.batcher import MAX_WAITING_INPUTS, Batcher, Input
from openllm.lanes import in_lane
from openllm_core.exceptions import GenerationError, OverloadedError


class GatedModel:
    """Holds its first batch until told, so that a test can queue requests behind it. A result is the first token."""

    def __init__(self):
        self.batches, self.busy, self.go = [], threading.Event(), threading.Event()
        self.batcher = Batcher(self.compute, max_batch_tokens=100)

    def compute(self, batch):
        self.busy.set()
        assert self.go.wait(60)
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


def run(*requests):
    async def main():
        return await model.finish(await model.queue(*requests))

    model = GatedModel()
    return asyncio.run(main()), model.batches[1:]


def test_inputs_of_like_length_share_a_batch_across_requests():
    results, batches = run([(1, 5), (2, 40)], [(3, 38)], [(4, 5), (5, 4)])
    assert results == [[1, 2], [3], [4, 5]]
    assert sorted(map(sorted, batches)) == [[1, 4, 5], [2, 3]]


def test_a_small_request_does_not_wait_for_all_of_a_large_one():
    _, batches = run([(1, 50)] * 20, [(2, 3)])
    assert batches[:3] == [[1, 1], [2], [1, 1]]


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
