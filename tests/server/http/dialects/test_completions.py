from concurrent.futures import ThreadPoolExecutor

import pytest
from openai.types import Completion, completion_create_params

from openllm.server.http.dialects.completions import CompletionRequest
from tests.support.models import SMOLLM, STORY_GREEDY, STORY_PROMPT
from tests.support.wire import events, refusal, strictly

PATH = "/v1/completions"
BASE = {"model": SMOLLM, "prompt": STORY_PROMPT, "max_tokens": 12, "temperature": 0}
EMOJI = [10813, 116, 243]


def complete(server, **fields):
    response = server.http.post(PATH, json=BASE | fields)
    assert response.status_code == 200, response.text
    return response.json()


def streamed(server, **fields):
    """The choices, joined, and the usage."""
    body = BASE | fields | {"stream": True, "stream_options": {"include_usage": True}}
    *chunks, last = events(server.http.post(PATH, json=body))
    assert strictly(Completion, last).choices == []
    joined = {}
    for chunk in chunks:
        (choice,) = chunk["choices"]
        # OpenAI's own streams have a null finish_reason, which its schema forgets to allow.
        strictly(Completion, chunk | {"choices": [choice | {"finish_reason": choice["finish_reason"] or "stop"}]})
        text, finish_reason = joined.get(choice["index"], ("", None))
        assert finish_reason is None
        joined[choice["index"]] = (text + choice["text"], choice["finish_reason"])
    return [joined[index] for index in range(len(joined))], last["usage"]


def tokenize(server, text):
    return server.http.post("/tokenize", json={"prompt": text}).json()["tokens"]


@pytest.mark.filterwarnings("ignore:deprecated$:DeprecationWarning")  # The openai package says so of this route.
def test_the_openai_package_gets_the_reference_text(client):
    assert client.completions.create(**BASE).choices[0].text == STORY_GREEDY
    assert "".join(chunk.choices[0].text for chunk in client.completions.create(**BASE, stream=True)) == STORY_GREEDY


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, (STORY_GREEDY, "length")),
        ({"stop": ["young man, a y"]}, (", I was a ", "stop")),
        ({"stop": ", and@@"}, (STORY_GREEDY, "length")),
        ({"echo": True}, (STORY_PROMPT + STORY_GREEDY, "length")),
        ({"echo": True, "max_tokens": 0}, (STORY_PROMPT, "length")),
        ({"logit_bias": {"2": 100}}, ("", "stop")),
        ({"structured_outputs": {"regex": "😊\u2028a"}}, ("😊\u2028a", "stop")),
        ({"logit_bias": {str(EMOJI[1]): 100}, "max_tokens": 1}, ("\ufffd", "length")),
    ],
)
def test_streamed_and_plain_agree(server, fields, expected):
    plain = strictly(Completion, complete(server, **fields))
    choices, usage = streamed(server, **fields)
    assert [(choice.text, choice.finish_reason) for choice in plain.choices] == choices == [expected]
    assert (usage["prompt_tokens"], usage["completion_tokens"]) == (4, plain.usage.completion_tokens)


def test_each_field_of_openai_is_honoured_harmless_or_refused(server):
    fields = completion_create_params.CompletionCreateParamsStreaming.__annotations__.keys()
    assert fields - CompletionRequest.model_fields.keys() == {"user"}
    assert refusal(server.http.post(PATH, json=BASE | {"suffix": "The end"})).param == "suffix"
    nulls = dict.fromkeys(CompletionRequest.model_fields) | BASE | {"suffix": "", "user": "a", "best_of": 1}
    assert complete(server, **nulls)["choices"][0]["text"] == STORY_GREEDY


def test_the_default_length_is_openais(server):
    assert complete(server, max_tokens=None, ignore_eos=True)["usage"]["completion_tokens"] == 16


@pytest.mark.parametrize("as_ids", [False, True])
def test_several_prompts_each_get_n_choices(server, as_ids):
    texts = [STORY_PROMPT, "The capital of France is"]
    fields = {"prompt": [tokenize(server, text) for text in texts] if as_ids else texts, "n": 2, "max_tokens": 3}
    solo = [complete(server, prompt=text, max_tokens=3)["choices"][0]["text"] for text in texts]
    plain = strictly(Completion, complete(server, **fields))
    choices, usage = streamed(server, **fields)
    assert [(choice.index, choice.text) for choice in plain.choices] == list(enumerate(solo[:1] * 2 + solo[1:] * 2))
    assert [text for text, _ in choices] == [choice.text for choice in plain.choices]
    assert (usage["prompt_tokens"], usage["completion_tokens"]) == (plain.usage.prompt_tokens, 12) == (9, 12)


def test_echoed_logprobs_score_the_text_as_generation_did(server):
    made = strictly(Completion, complete(server, logprobs=2)).choices[0].logprobs
    whole = STORY_PROMPT + STORY_GREEDY
    reply = complete(server, prompt=tokenize(server, whole), echo=True, logprobs=2, max_tokens=0)
    scored = reply["choices"][0]["logprobs"]
    assert (reply["choices"][0]["text"], reply["usage"]["completion_tokens"]) == (whole, 0)
    assert scored["token_logprobs"][0] is scored["top_logprobs"][0] is None
    assert scored["token_logprobs"][4:] == pytest.approx(made.token_logprobs, abs=1e-2)
    assert scored["text_offset"][4:] == made.text_offset
    assert all(whole.startswith(token, at) for token, at in zip(scored["tokens"], scored["text_offset"], strict=True))
    assert all(len(top) == 2 and token in top for token, top in zip(made.tokens, made.top_logprobs, strict=True))


def test_parts_of_a_character_are_spelt_as_bytes(server):
    logprobs = complete(server, prompt=EMOJI, echo=True, logprobs=0, max_tokens=0)["choices"][0]["logprobs"]
    assert all(token.startswith("bytes:\\x") for token in logprobs["tokens"])
    assert len(set(logprobs["tokens"])) == 3


def test_best_of_returns_n(server):
    assert len(complete(server, best_of=3, n=2, temperature=1, max_tokens=2)["choices"]) == 2


@pytest.mark.parametrize("prompt", [[-1], [49152], [2**70], [], [[]], [[1], []], ["a", 1], {"text": "a"}, 7, None])
def test_a_bad_prompt_is_refused(server, prompt):
    assert refusal(server.http.post(PATH, json=BASE | {"prompt": prompt})).param.startswith("prompt")


def test_a_long_prompt_is_refused_before_any_event(server):
    error = refusal(server.http.post(PATH, json=BASE | {"prompt": "word " * 9000, "stream": True}))
    assert error.code == "context_length_exceeded"
    assert "8192" in error.message and "9001" in error.message


def test_requests_in_one_batch_keep_their_own_settings(server):
    requests = [{}, {"temperature": 2, "seed": 1}, {"logit_bias": {"30": 100}}]
    solo = [complete(server, **fields)["choices"] for fields in requests]
    with ThreadPoolExecutor(4) as pool:
        together = pool.map(lambda fields: complete(server, **fields)["choices"], requests)
        refusal(server.http.post(PATH, json=BASE | {"prompt": [-1]}))
        assert list(together) == solo
    assert len({choices[0]["text"] for choices in solo}) == 3
