"""Clients that leave, stall or crowd in, and a model that fails."""

import contextlib
import json
from pathlib import Path

import openai
import pytest

from tests.server.faulty_llm import FAILING_TOKEN, FATAL_TOKEN
from tests.support.server import ServerProcess, eventually
from tests.support.wire import ENDLESS, HELLO, check_hang_up, events, read_until, refusal, send, wait_for_load

PATH = "/v1/completions"
SHORT = {"prompt": "a", "max_tokens": 2, "ignore_eos": True}
LONGEST = ENDLESS | {"max_tokens": 30_000}


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (PATH, ENDLESS),
        (PATH, ENDLESS | {"stream": True}),
        (PATH, ENDLESS | {"stream": True, "prompt": ["a", "b"]}),
        ("/v1/chat/completions", ENDLESS | {"messages": HELLO}),
        ("/v1/responses", {"input": "a", "max_output_tokens": 8000, "ignore_eos": True, "stream": True}),
        ("/v1/messages", ENDLESS | {"messages": HELLO, "stream": True}),
        ("/v1/generate_stream", {"prompt": "a", "llm_config": {"max_tokens": 8000, "ignore_eos": True}}),
    ],
)
def test_a_hang_up_stops_the_work_and_frees_its_blocks(guarded, path, body):
    check_hang_up(guarded, path, body)


def test_a_full_queue_refuses_and_recovers(guarded):
    with send(guarded, PATH, ENDLESS | {"n": 2}):
        wait_for_load(guarded, running=2)
        with send(guarded, PATH, ENDLESS):
            wait_for_load(guarded, running=2, waiting=1)
            for body in ({"n": 2}, {"n": 2, "stream": True}, {"prompt": ["a", "b"]}):
                refused = guarded.http.post(PATH, json=SHORT | body)
                assert refusal(refused, 429).code == "overloaded"
                assert int(refused.headers["retry-after"]) >= 1
            assert guarded.http.get("/readyz").status_code == 200
        # The queued request has hung up, and nothing is left of the one that was half accepted.
        wait_for_load(guarded, running=2)
    wait_for_load(guarded)
    assert guarded.http.post(PATH, json=SHORT | {"n": 4}).json()["usage"]["completion_tokens"] == 8


def test_a_waiting_stream_is_kept_alive(faulty):
    with contextlib.ExitStack() as stack:
        running = stack.enter_context(send(faulty, PATH, LONGEST))
        wait_for_load(faulty, running=1)
        waiting = stack.enter_context(send(faulty, PATH, SHORT | {"stream": True}))
        assert b"data:" not in read_until(waiting, b": keep-alive\n\n")
        running.close()
        assert b'"finish_reason":"length"' in read_until(waiting, b"data: [DONE]")


def test_a_client_that_stops_reading_loses_only_its_own_stream(faulty):
    # Each native event repeats the prompt, so the socket's buffers fill soon.
    body = {"prompt": ("=" * 64 + "\n") * 400, "llm_config": {"max_tokens": 20_000, "ignore_eos": True}}
    with send(faulty, "/v1/generate_stream", body) as stalled:
        eventually(lambda: faulty.metric("openllm_errors_total", code="client_stalled"))
        wait_for_load(faulty)
        assert events(faulty.http.post(PATH, json=SHORT | {"stream": True}))
        assert b"[DONE]" not in b"".join(iter(lambda: stalled.recv(2**20), b""))


@pytest.mark.filterwarnings("ignore:deprecated$:DeprecationWarning")  # The openai package says so of this route.
def test_a_failed_step_fails_its_requests_and_no_others(faulty):
    body = {"model": "", "prompt": [FAILING_TOKEN] * 3, "max_tokens": 2}
    assert refusal(faulty.http.post(PATH, json=body), 500).type == "server_error"
    with openai.OpenAI(base_url=f"{faulty.address}/v1", api_key="none") as client:
        stream = client.completions.create(**body, stream=True)
        with pytest.raises(openai.APIError) as raised:
            list(stream)
    assert raised.value.code == "generation_failed"
    assert faulty.http.get("/readyz").status_code == 200
    assert faulty.http.post(PATH, json=SHORT).json()["usage"]["completion_tokens"] == 2


def test_an_unexpected_error_is_told_only_to_the_log(faulty):
    response = faulty.http.post(PATH, json={"prompt": "crash"})
    message = refusal(response, 500).message
    assert "secret" not in message and response.headers["x-request-id"] in message
    assert "a secret of the server's" in faulty.log()


def test_a_dead_engine_fails_readiness(tiny):
    with ServerProcess(tiny, llm_class="faulty_llm:FaultyLLM", cwd=Path(__file__).parent) as doomed:
        assert doomed.http.post(PATH, json={"prompt": [FATAL_TOKEN] * 3}).is_server_error
        eventually(lambda: doomed.http.get("/readyz").status_code == 503)
        refused = doomed.http.post(PATH, json=SHORT)
        assert refusal(refused, 503) and "retry-after" in refused.headers
        assert doomed.metric("openllm_workers") == 0


def test_the_timeout_ends_the_work_and_not_only_the_reply(tiny):
    with ServerProcess(tiny, host="localhost", server_timeout=0.5, prompt_lookup=False) as hasty:
        assert refusal(hasty.http.post(PATH, json=LONGEST), 504).code == "timeout"
        last = hasty.http.post(PATH, json=LONGEST | {"stream": True}).text.split("\n\n")[-2]
        assert json.loads(last.removeprefix("data: "))["error"]["code"] == "timeout"
        assert hasty.metric("openllm_completion_tokens_total") < 30_000
        eventually(lambda: hasty.metric("openllm_requests_running") == 0, seconds=10)


def test_an_answered_request_leaves_nothing_in_memory(tiny):
    """BentoML's timeout would keep some 800 bytes of each for an hour."""
    with ServerProcess(tiny) as idle:

        def bytes_after(num_requests):
            assert all(idle.http.get("/livez").is_success for _ in range(num_requests))
            return idle.workers()[0].memory_info().rss

        warm = bytes_after(1000)
        assert bytes_after(4000) - warm < 4000 * 300
