"""Choices, length and logprobs multiply, and their product has a cap."""

import asyncio

import httpx
import pytest

import openllm
from openllm.server import limits
from openllm.server.http.app import create_app
from openllm.settings import ServerSettings
from tests.support.wire import HELLO, refusal

MANY = {"n": 128, "logprobs": 20}


@pytest.mark.parametrize(
    ("path", "body", "param"),
    [
        ("/v1/completions", MANY | {"prompt": [1000] * 2000, "max_tokens": 1, "echo": True}, "prompt"),
        ("/v1/completions", MANY | {"prompt": [1000] * 2000, "max_tokens": 0, "echo": True, "stream": True}, "prompt"),
        ("/v1/completions", MANY | {"prompt": "a", "max_tokens": 391}, "max_tokens"),
        ("/v1/completions", {"prompt": ["a"] * 256, "max_tokens": 4097}, "max_tokens"),
        (
            "/v1/chat/completions",
            {"messages": HELLO, "n": 128, "logprobs": True, "top_logprobs": 20, "min_tokens": 400},
            "max_tokens",
        ),
        ("/v1/responses", {"input": "a", "best_of": 128, "top_logprobs": 20, "max_output_tokens": 400}, "max_tokens"),
        ("/v1/generate", {"prompt": "a", "llm_config": MANY | {"max_new_tokens": 400}}, "max_tokens"),
        ("/hf/agent", {"inputs": "a", "parameters": MANY | {"max_new_tokens": 400}}, "max_tokens"),
    ],
)
def test_a_reply_over_the_cap_is_refused_with_the_length_that_fits(server, path, body, param):
    error = refusal(server.http.post(path, json=body))
    assert error.param == param
    assert f"Keep {param} to {4096 if body.get('max_tokens') == 4097 else 390} tokens" in error.message


class PassingOn(openllm.LLM):
    def generate(self, prompt, **kwargs):
        return super().generate(prompt, **kwargs)


@pytest.mark.parametrize("llm_class", [openllm.LLM, PassingOn])
def test_a_default_limit_shrinks_to_the_cap_or_to_the_context(tiny, monkeypatch, llm_class):
    monkeypatch.setattr(limits, "MAX_REPLY_ENTRIES", 60)

    async def lengths(llm):
        transport = httpx.ASGITransport(create_app(llm, ServerSettings()))
        async with httpx.AsyncClient(transport=transport, base_url="http://localhost") as http:
            for prompt, settings in [("a", {"n": 2, "logprobs": 2}), ("a", {}), (" a" * 50, {})]:
                body = {"prompt": prompt, "llm_config": settings | {"ignore_eos": True}}
                outputs = (await http.post("/v1/generate", json=body)).json()["outputs"]
                yield [len(output["token_ids"]) for output in outputs]

    async def collect(llm):
        return [each async for each in lengths(llm)]

    with llm_class(tiny, max_model_len=64, threads=1) as llm:
        assert asyncio.run(collect(llm)) == [[10, 10], [60], [14]]
