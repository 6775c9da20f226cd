"""The engine's thread and its streams. The toy model steps only when a test lets it."""

import asyncio
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from openllm.engine import thread as thread_module
from openllm.engine.thread import EngineThread
from openllm_core.exceptions import GenerationError, OverloadedError, ValidationError
from tests.support.backends import outputs_of
from tests.support.toy_engine import VOCAB_SIZE, ToyRunner, sample_without_engine, toy_engine, toy_job

ENDLESS = 10_000


@pytest.fixture
def runner():
    return ToyRunner()


@pytest.fixture
def gate(runner):
    """Closed at first: the engine waits inside its step."""
    gate = threading.Event()
    runner.before_step = lambda chunks: gate.wait()
    return gate


@pytest.fixture
def thread(runner, gate):
    thread = EngineThread(toy_engine(runner, max_num_seqs=2), capacity=5)
    yield thread
    gate.set()
    thread.close()


def read(stream):
    async def collect():
        return [event async for event in stream]

    return outputs_of(asyncio.run(collect()))


def expected(job):
    return [sample_without_engine(job.request, index) for index in range(job.request.config.n)]


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


def is_empty(thread):
    stats = thread.stats()
    return (stats.num_running, stats.num_waiting, stats.num_used_blocks) == (0, 0, 0)


def test_callers_on_many_threads_and_loops_get_their_own_tokens(thread, gate):
    gate.set()
    jobs = [toy_job([seed % VOCAB_SIZE], seed=seed, max_new_tokens=30) for seed in range(60)]
    with ThreadPoolExecutor(5) as pool:
        assert list(pool.map(lambda job: read(thread.submit(job)), jobs)) == [expected(job) for job in jobs]
    assert is_empty(thread)


def test_a_stream_outlives_the_loop_that_began_to_read_it(thread, gate):
    job = toy_job([1])
    stream = thread.submit(job)
    with pytest.raises(TimeoutError):
        asyncio.run(asyncio.wait_for(anext(stream), 0.01))
    gate.set()
    assert read(stream) == expected(job)


def test_a_full_queue_refuses_counting_choices_and_recovers(thread, gate):
    first = thread.submit(toy_job([1], n=4))
    with pytest.raises(OverloadedError):
        thread.submit(toy_job([2], n=2))
    second = thread.submit(toy_job([3]))
    with pytest.raises(OverloadedError):
        thread.submit(toy_job([4]))
    gate.set()
    assert [len(read(stream)) for stream in (first, second)] == [4, 1]
    assert len(read(thread.submit(toy_job([2], n=5)))) == 5


def test_a_request_wider_than_the_queue_is_not_told_to_retry(thread):
    with pytest.raises(ValidationError, match="lower n"):
        thread.submit(toy_job([1], n=6))


def test_closing_running_and_queued_streams_ends_their_work(thread, gate, runner):
    streams = [thread.submit(toy_job([first], max_new_tokens=ENDLESS)) for first in range(5)]
    wait_until(lambda: thread.stats().num_used_blocks)
    for stream in streams:
        asyncio.run(stream.aclose())
    gate.set()
    wait_until(lambda: is_empty(thread))
    assert len(runner.steps) == 1
    assert [read(stream) for stream in streams] == [[]] * 5


def test_a_dropped_stream_ends_its_work(thread, gate, runner):
    thread.submit(toy_job([1], max_new_tokens=ENDLESS))
    gate.set()
    wait_until(lambda: is_empty(thread))
    assert len(runner.steps) <= 1


def test_closing_a_stream_wakes_its_reader(thread):
    async def scenario():
        stream = thread.submit(toy_job([1]))
        reader = asyncio.ensure_future(anext(stream, "ended"))
        await asyncio.sleep(0)
        await stream.aclose()
        return await reader

    assert asyncio.run(scenario()) == "ended"


def test_stopping_one_choice_leaves_the_other(thread, gate, runner):
    job = toy_job([1], n=2, max_new_tokens=50)
    stream = thread.submit(job)
    stream.stop(0)
    gate.set()
    assert read(stream) == expected(job)[1:]
    assert runner.num_computed <= 51


def test_a_reader_that_stalls_is_ended_and_others_go_on(thread, gate, monkeypatch):
    monkeypatch.setattr(thread_module, "MAX_UNREAD_EVENTS", 20)
    stalled, other = thread.submit(toy_job([1], max_new_tokens=ENDLESS)), toy_job([2], max_new_tokens=15)
    gate.set()
    assert read(thread.submit(other)) == expected(other)
    wait_until(lambda: is_empty(thread))
    for _ in range(20):
        asyncio.run(stalled.__anext__())
    with pytest.raises(GenerationError, match="not being read"):
        read(stalled)


def test_a_failed_step_fails_only_its_own_requests(thread, gate, runner, caplog):
    def fail_on_seven(chunks):
        gate.wait()
        if any(chunk.token_ids == [7, 7, 7] for chunk in chunks):
            raise RuntimeError("out of luck\nand a second line")

    runner.before_step = fail_on_seven
    doomed, queued = thread.submit(toy_job([7, 7, 7], n=2)), toy_job([1])
    wait_until(lambda: thread.stats().num_running == 2)
    stream = thread.submit(queued)
    gate.set()
    with pytest.raises(GenerationError, match=r"RuntimeError: out of luck$"):
        read(doomed)
    assert read(stream) == expected(queued)
    assert thread.stats().healthy and is_empty(thread)
    assert "and a second line" in caplog.text


def test_a_request_that_bans_every_token_fails_alone(thread, gate):
    good = toy_job([1], max_new_tokens=40)
    streams = [thread.submit(good), thread.submit(toy_job([1], suppress_tokens=list(range(VOCAB_SIZE))))]
    gate.set()
    with pytest.raises(GenerationError, match="No token is left"):
        read(streams[1])
    assert read(streams[0]) == expected(good)


def test_a_broken_engine_fails_its_requests_and_says_it_is_unhealthy(thread, gate, runner):
    runner.release = lambda sequence_id: 1 / 0
    streams = [thread.submit(toy_job([first], max_new_tokens=1 + first * ENDLESS)) for first in range(4)]
    gate.set()
    for stream in streams:
        with pytest.raises(GenerationError, match="engine has stopped"):
            read(stream)
    assert not thread.stats().healthy


def test_close_fails_what_runs_and_frees_the_runner(thread, gate, runner):
    streams = [thread.submit(toy_job([first], max_new_tokens=ENDLESS)) for first in range(4)]
    gate.set()
    thread.close()
    for stream in streams:
        with pytest.raises(GenerationError, match="closed"):
            read(stream)
    with pytest.raises(GenerationError, match="closed"):
        thread.submit(toy_job([1]))
    assert runner.closed and is_empty(thread)


def test_a_step_wakes_a_loop_once(thread, gate, runner):
    async def scenario():
        loop, wakes = asyncio.get_running_loop(), []
        call = loop.call_soon_threadsafe
        loop.call_soon_threadsafe = lambda *args: (wakes.append(len(runner.steps)), call(*args))
        runner.before_step = lambda chunks: (gate.wait(), time.sleep(0.005))

        async def drain(stream):
            return [event async for event in stream]

        readers = asyncio.gather(*(drain(thread.submit(toy_job([first]))) for first in range(2)))
        await asyncio.sleep(0)
        gate.set()
        await readers
        return wakes.copy()

    wakes = asyncio.run(scenario())
    assert len(wakes) == len(set(wakes)) > 0
