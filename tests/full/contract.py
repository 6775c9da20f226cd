"""What every backend must do, asked of a real server over HTTP.

A backend's suite subclasses `Contract`, names the backend, and gives the fixture `model_id`: SmolLM, unquantised.
"""

import json
import re
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.support.backends import tokenizer_of
from tests.support.checkout import run
from tests.support.exactness import reference_logits, reference_model
from tests.support.models import SMOLLM, STORY_GREEDY, STORY_PROMPT, checkpoint
from tests.support.server import ServerProcess, eventually

GREETING = [{"role": "user", "content": "Say hello."}]
ENDLESS = {"max_tokens": 8000, "ignore_eos": True}
WORDS = ["apple", "tiger", "river", "piano", "cloud", "green", "horse", "table"]


def body_of(fields):
    return {"prompt": STORY_PROMPT, "max_tokens": 12, "temperature": 0} | fields


def complete(server, **fields):
    reply = server.http.post("/v1/completions", json=body_of(fields))
    assert reply.status_code == 200, reply.text
    return reply.json()


def texts(reply):
    return [choice["text"] for choice in reply["choices"]]


def open_stream(server, **fields):
    body = body_of(fields) | {"stream": True, "stream_options": {"include_usage": True}}
    return server.http.stream("POST", "/v1/completions", json=body)


def events_of(reply):
    return (json.loads(line[5:]) for line in reply.iter_lines() if line.startswith("data: {"))


def streamed(server, **fields):
    with open_stream(server, **fields) as reply:
        return list(events_of(reply))


def joined(events):
    return "".join(choice["text"] for event in events for choice in event["choices"])


def counts(usage):
    return usage["prompt_tokens"], usage["completion_tokens"], usage["total_tokens"]


def num_running(server):
    return server.metric("openllm_requests_running")


class Contract:
    backend: str

    @pytest.fixture(scope="class")
    @classmethod
    def server(cls, model_id):
        with ServerProcess(model_id, backend=cls.backend) as process:
            assert process.address
            yield process

    def test_it_is_the_backend_that_was_asked_for(self, server):
        assert server.http.get("/v1/metadata").json()["backend"] == self.backend

    def test_the_reference_greedy_text_and_its_usage(self, server):
        reply = complete(server)
        assert texts(reply) == [STORY_GREEDY]
        assert reply["choices"][0]["finish_reason"] == "length"
        assert counts(reply["usage"]) == (4, 12, 16)

    @pytest.mark.parametrize("fields", [{}, {"stop": [" woman"]}, {"temperature": 1, "seed": 3}], ids=str)
    def test_a_stream_equals_the_plain_reply(self, server, fields):
        plain, events = complete(server, **fields), streamed(server, **fields)
        assert len(events) > 2
        assert [joined(events)] == texts(plain)
        assert events[-2]["choices"][0]["finish_reason"] == plain["choices"][0]["finish_reason"]
        assert counts(events[-1]["usage"]) == counts(plain["usage"])

    @pytest.mark.parametrize(
        ("fields", "text", "reason"),
        [
            ({"stop": ["young man, a y"]}, ", I was a ", "stop"),
            ({"stop": [", and@@"]}, STORY_GREEDY, "length"),
            ({"stop_token_ids": [436]}, ", I", "stop"),
            ({"logit_bias": {"2": 100}}, "", "stop"),
        ],
        ids=["string", "held back", "token", "end of turn"],
    )
    def test_stops(self, server, fields, text, reason):
        events = streamed(server, **fields)
        assert (joined(events), events[-2]["choices"][0]["finish_reason"]) == (text, reason)

    @pytest.mark.parametrize(("fields", "num_tokens"), [({"ignore_eos": True}, 12), ({"min_tokens": 3}, 4)], ids=str)
    def test_the_end_token_can_be_put_off(self, server, fields, num_tokens):
        assert complete(server, logit_bias={"2": 100}, **fields)["usage"]["completion_tokens"] == num_tokens

    def test_a_chat_has_the_models_own_template_and_ends_by_itself(self, server):
        prompt = server.http.post("/v1/helpers/messages", json={"messages": GREETING, "add_generation_prompt": True})
        assert prompt.text.endswith("<|im_start|>user\nSay hello.<|im_end|>\n<|im_start|>assistant\n")
        reply = server.http.post("/v1/chat/completions", json={"messages": GREETING, "temperature": 0}).json()
        (choice,) = reply["choices"]
        assert choice["finish_reason"] == "stop"
        assert choice["message"]["content"].startswith("Hello")
        assert "<|" not in choice["message"]["content"]
        assert reply["usage"]["prompt_tokens"] == len(tokenizer_of(SMOLLM).encode(prompt.text).ids)

    def test_an_image_is_refused_with_what_would_work(self, server):
        """By the backend's name if it takes none, and otherwise by that of the model, which is for text."""
        pixel = "data:image/gif;base64,R0lGODlhAQABAIAAAAAAAP///yH5BAEAAAAALAAAAAABAAEAAAIBRAA7"
        messages = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": pixel}}]}]
        reply = server.http.post("/v1/chat/completions", json={"messages": messages})
        assert (reply.status_code, reply.json()["error"]["param"]) == (400, "messages")
        by_backend = f"The {self.backend} backend takes no images. Use the pt or the vllm backend"
        by_model = r"takes only text(. For images, use a model that sees|, since it has no mmproj file)"
        assert re.search(by_model if self.backend in ("pt", "vllm") else by_backend, reply.json()["error"]["message"])

    def test_a_seed_repeats_its_choices_also_beside_another_request(self, server):
        fields = {"n": 4, "seed": 7, "temperature": 1, "max_tokens": 6, "ignore_eos": True}
        first = complete(server, **fields)
        assert len(set(texts(first))) > 1
        assert counts(first["usage"]) == (4, 24, 28)
        assert texts(complete(server, **fields | {"seed": 8})) != texts(first)
        with open_stream(server, temperature=1, **ENDLESS) as neighbour:
            next(events := events_of(neighbour))
            assert texts(complete(server, **fields)) == texts(first)
            assert next(events)

    def test_without_a_seed_replies_differ(self, server):
        fields = {"temperature": 1.5, "max_tokens": 8, "ignore_eos": True}
        replies = [*texts(complete(server, **fields)), *texts(complete(server, n=2, **fields))]
        assert len(set(replies)) == 3

    def test_eight_callers_never_get_each_others_text(self, server):
        together = threading.Barrier(len(WORDS))

        def call(number):
            together.wait()
            # The lengths differ, so they read their prompts and leave the batch at different steps.
            prompt = f"My word is {WORDS[number]}.\n" * (5 + number) + "My word is"
            return joined(streamed(server, prompt=prompt, max_tokens=7 + 6 * (number % 2)))

        with ThreadPoolExecutor(len(WORDS)) as pool:
            replies = list(pool.map(call, range(len(WORDS))))
        assert replies == [f" {word}" + f".\nMy word is {word}" * (1 + number % 2) for number, word in enumerate(WORDS)]

    def test_each_request_of_a_crowd_obeys_its_own_settings(self, server):
        settings = [{}, {"temperature": 2, "ignore_eos": True}, {"logit_bias": {"253": 100}}]
        with ThreadPoolExecutor(len(settings)) as pool:
            greedy, hot, biased = pool.map(lambda fields: texts(complete(server, **fields))[0], settings)
        assert (greedy, biased) == (STORY_GREEDY, " a" * 12)
        assert hot != greedy

    def test_logprobs_are_those_of_transformers(self, server):
        logprobs = complete(server, logprobs=2, max_tokens=3)["choices"][0]["logprobs"]
        assert logprobs["tokens"] == [",", " I", " was"]
        token_ids = tokenizer_of(SMOLLM).encode(f"{STORY_PROMPT}, I was").ids
        logits = reference_logits(reference_model(checkpoint(SMOLLM)), token_ids, len(token_ids))
        expected = [
            row[token] - np.logaddexp.reduce(row) for row, token in zip(logits[3:], token_ids[4:], strict=False)
        ]
        assert logprobs["token_logprobs"] == pytest.approx(expected, abs=0.02)
        assert [len(row) for row in logprobs["top_logprobs"]] == [2, 2, 2]

    @pytest.mark.parametrize("temperature", [0, 1])
    def test_a_schema_is_obeyed(self, server, temperature):
        properties = {"colour": {"enum": ["red", "grün"]}, "done": {"type": "boolean"}}
        schema = {"type": "object", "properties": properties, "required": [*properties], "additionalProperties": False}
        reply = complete(server, max_tokens=60, temperature=temperature, structured_outputs={"json": schema})
        answer = json.loads(*texts(reply))
        assert answer["colour"] in ("red", "grün")
        assert answer["done"] in (True, False)

    @pytest.mark.parametrize("fields", [{"prompt": "word " * 9000}, {"prompt": [49152]}, {"max_tokens": 8190}])
    def test_a_bad_request_is_refused_before_any_event(self, server, fields):
        with open_stream(server, **fields) as reply:
            assert reply.status_code == 400
        assert texts(complete(server)) == [STORY_GREEDY]

    def test_a_short_request_does_not_wait_for_a_long_one(self, server):
        eventually(lambda: num_running(server) == 0)
        with open_stream(server, **ENDLESS) as long:
            next(events := events_of(long))
            assert server.http.get("/readyz").status_code == 200
            assert texts(complete(server)) == [STORY_GREEDY]
            eventually(lambda: num_running(server) == 1, seconds=20)
            assert next(events)

    def test_a_hang_up_stops_the_work(self, server):
        eventually(lambda: num_running(server) == 0)
        with open_stream(server, n=2, **ENDLESS) as reply:
            next(events := events_of(reply))
            eventually(lambda: num_running(server) == 2)
            assert next(events)
        (worker,) = server.workers()

        # The gauge could be wrong, so ask the system too. 8000 tokens would take far longer than this.
        eventually(lambda: num_running(server) == 0 and worker.cpu_percent(interval=1) < 5, seconds=30)
        assert server.metric("openllm_kv_blocks_used") == 0

    def test_it_stops_cleanly_while_a_request_runs(self, model_id):
        """In a program of the user's, which leaves without closing anything."""
        code = (
            "import openllm, sys\n"
            "llm = openllm.LLM(sys.argv[1], backend=sys.argv[2])\n"
            "stream = llm.generate_iterator(sys.argv[3], max_new_tokens=8000, ignore_eos=True, temperature=0)\n"
            "print(next(stream).outputs[0].text)"
        )
        result = run(sys.executable, "-c", code, model_id, self.backend, STORY_PROMPT)
        assert result.stdout.startswith(",")
        assert "Error" not in result.stderr
