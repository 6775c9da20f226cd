"""What constraints may cost on vLLM. The host and the grammars are scripted, so that the costs are exact."""

import asyncio
import queue
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from openllm.backends.vllm.dispatcher import Dispatcher
from openllm.backends.vllm.messages import Step
from openllm_core.backend import BackendStats, Event
from openllm_core.exceptions import ValidationError
from tests.support.backends import request
from tests.support.constraints import regex

STATS = BackendStats(num_running=0, num_waiting=0)


class CostlyGrammar:
    is_complete = False
    process = SimpleNamespace(constraint=regex("a+"), compiled=SimpleNamespace(lark=""))

    def __init__(self, cost, on_append=lambda: None):
        self.seconds, self.cost, self.on_append = 0, cost, on_append

    def fork(self):
        return CostlyGrammar(self.cost, self.on_append)

    def append(self, token_id):
        self.seconds = self.cost
        self.on_append()


@pytest.fixture
def steps():
    return queue.SimpleQueue()


@pytest.fixture
def dispatcher(steps):
    host = SimpleNamespace(
        incoming=iter(steps.get, None), send=lambda _: None, hang_up=lambda: steps.put(None), reap=lambda: None
    )
    opened = Dispatcher(host, 1024, STATS)
    yield opened
    opened.close()


def submit(dispatcher, grammar, n=1):
    return dispatcher.submit(request([5], n=n, temperature=1, max_new_tokens=2), grammar, None)[0]


async def is_refused(stream):
    try:
        assert [event async for event in stream][-1].finish_reason == "length"
    except ValidationError as error:
        return "hold vLLM up" in str(error)
    return False


@pytest.mark.parametrize(
    ("costs", "refused"),
    [
        ([(128, 0.019), (1, 0.01)], [0]),
        ([(1, 0.3), (1, 0.45), (1, 0.3), (1, 0.4), (1, 0.001)], [1, 3]),
        ([(128, 0.002)] * 4 + [(1, 0.1)], [4]),
        ([(1, 0.01)] * 64, []),
    ],
    ids=["wide", "several", "cheap crowd", "within the budget"],
)
def test_the_costliest_requests_end_until_a_step_fits(dispatcher, steps, costs, refused):
    streams = [submit(dispatcher, CostlyGrammar(cost), n) for n, cost in costs]
    for _ in range(2):
        news = [(job, Event(index=index, token_ids=[7])) for job, (n, _) in enumerate(costs) for index in range(n)]
        steps.put(Step(news, STATS))
    assert [job for job, stream in enumerate(streams) if asyncio.run(is_refused(stream))] == refused


def test_a_request_is_taken_while_a_grammar_works(dispatcher, steps):
    working, done = threading.Event(), threading.Event()
    stream = submit(dispatcher, CostlyGrammar(0, lambda: (working.set(), done.wait())))
    steps.put(Step([(0, Event(index=0, token_ids=[7]))], STATS))
    with ThreadPoolExecutor(1) as pool:
        try:
            assert working.wait(30)
            pool.submit(submit, dispatcher, None).result(30)
        finally:
            done.set()
    assert asyncio.run(anext(stream)).token_ids == [7]
