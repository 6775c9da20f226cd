import json

import pytest

from tests.full.contract import ENDLESS, Contract, body_of, complete, events_of, num_running, open_stream, texts
from tests.full.vllm.processes import family_below, listening_addresses, wait_until_gone
from tests.support.models import SMOLLM, STORY_PROMPT
from tests.support.server import eventually


@pytest.fixture(scope="module")
def model_id():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OPENLLM_KV_CACHE_SIZE", "512MiB")
        yield SMOLLM


class TestContract(Contract):
    backend = "vllm"

    def test_best_of_and_echo(self, server):
        fields = {"temperature": 1, "seed": 1, "max_tokens": 4, "ignore_eos": True}
        choices = complete(server, n=3, logprobs=0, **fields)["choices"]
        best = max(choices, key=lambda choice: sum(choice["logprobs"]["token_logprobs"]))
        assert texts(complete(server, best_of=3, echo=True, **fields)) == [STORY_PROMPT + best["text"]]

    def test_a_repeated_prompt_is_read_from_the_cache(self, server):
        usages = [complete(server, prompt="Count on. " * 50, max_tokens=1)["usage"] for _ in range(2)]
        assert [usage["prompt_tokens_details"]["cached_tokens"] for usage in usages] == [0, 128]

    def test_a_tool_call_can_be_forced(self, server):
        parameters = {"type": "object", "properties": {"city": {"enum": ["Oslo"]}}, "required": ["city"]}
        tool = {"name": "weather", "parameters": parameters | {"additionalProperties": False}}
        body = {"messages": [{"role": "user", "content": "Hi"}], "tools": [{"type": "function", "function": tool}]}
        choice = {"type": "function", "function": {"name": "weather"}}
        reply = server.http.post("/v1/chat/completions", json=body | {"tool_choice": choice, "temperature": 0})
        (call,) = reply.raise_for_status().json()["choices"][0]["message"]["tool_calls"]
        assert json.loads(call["function"]["arguments"]) == {"city": "Oslo"}

    def test_what_vllm_lacks_is_refused_by_name(self, server):
        for fields in {"typical_p": 0.5}, {"temperature": 0.001}:
            reply = server.http.post("/v1/completions", json=body_of(fields))
            assert (reply.status_code, [reply.json()["error"]["param"]]) == (400, [*fields])

    def test_vllm_keeps_to_itself(self, server):
        family = family_below(*server.workers())
        assert listening_addresses(family) <= {"127.0.0.1"}
        assert family[0].environ()["VLLM_NO_USAGE_STATS"] == "1"
        assert "vllm:" not in server.metrics_text()

    def test_a_hang_up_stops_vllm_itself(self, server):
        family = family_below(*server.workers())
        with open_stream(server, **ENDLESS) as reply:
            next(events := events_of(reply))
            eventually(lambda: server.metric("openllm_kv_blocks_used") > 0)
            assert next(events)
        eventually(lambda: num_running(server) == 0)
        eventually(lambda: max(process.cpu_percent(interval=0.5) for process in family) < 5, seconds=60)

    def test_nothing_outlives_a_killed_worker(self, server):
        """It comes last, since the server is of no use afterwards."""
        (worker,) = server.workers()
        family = family_below(worker)
        assert len(family) > 1
        server.process.kill()
        worker.kill()
        wait_until_gone(family)
