"""Ollama's API on the wire, under `start`. tests/full/ollama has its real clients, and `serve`."""

import asyncio
import json
import math
import random
import re
from datetime import UTC, datetime

import httpx
import pytest

from openllm import LLM
from openllm.server.http.app import create_app
from openllm.server.http.dialects.ollama.messages import Message, translate_messages
from openllm.settings import ServerSettings
from tests.support.models import MINILM, SMOLLM, STORY_GREEDY, STORY_PROMPT
from tests.support.ollama import coder_weights, pull_into
from tests.support.puppet import (
    BROKEN_CALL,
    CITY,
    CLOCK_CALL,
    CONTEXT_LENGTH,
    END,
    INFILL,
    THOUGHT,
    VOCABULARY,
    WEATHER_CALL,
    failing_after,
    saying,
)
from tests.support.wire import HELLO, check_hang_up, json_lines, ollama_refusal

TOOLS = [{"function": {"name": "weather", "parameters": CITY}}, {"type": "function", "function": {"name": "clock"}}]
DURATIONS = ("load_duration", "prompt_eval_duration", "eval_duration")


def ask(server, route, **fields):
    response = server.http.post(f"/api/{route}", json={"stream": False, **fields})
    assert response.status_code == 200, response.text
    return response.json()


def count(server, messages, **fields):
    return server.http.post("/tokenize", json={"messages": messages, **fields}).json()["count"]


def test_a_chat_streams_unless_told_not_to_and_equals_openais(server):
    request = {"model": f"{SMOLLM}:latest", "messages": HELLO, "options": {"temperature": 0, "num_predict": 6}}
    *lines, last = json_lines(server.http.post("/api/chat", json=request))
    whole = ask(server, "chat", **request)
    other = server.http.post("/v1/chat/completions", json={"messages": HELLO, "temperature": 0, "max_tokens": 6}).json()
    text = other["choices"][0]["message"]["content"]
    assert "".join(line["message"]["content"] for line in lines) == whole["message"]["content"] == text
    assert not any(line["done"] for line in lines)
    for reply in (last, whole):
        assert (reply["model"], reply["done"], reply["done_reason"]) == (request["model"], True, "length")
        assert (reply["prompt_eval_count"], reply["eval_count"]) == (other["usage"]["prompt_tokens"], 6)
        assert min(reply[name] for name in DURATIONS) > 0
        assert sum(reply[name] for name in DURATIONS) == pytest.approx(reply["total_duration"], abs=9)
        assert datetime.fromisoformat(reply["created_at"]).tzinfo == UTC


def test_a_raw_prompt_is_continued_with_logprobs(server):
    options = {"temperature": 0, "num_predict": 12}
    reply = ask(server, "generate", prompt=STORY_PROMPT, raw=True, options=options, logprobs=True, top_logprobs=2)
    assert reply["response"] == "".join(token["token"] for token in reply["logprobs"]) == STORY_GREEDY
    assert [token["top_logprobs"][0]["logprob"] for token in reply["logprobs"]] == [
        token["logprob"] for token in reply["logprobs"]
    ]
    assert "context" not in reply


def test_options_mean_what_our_own_fields_do(server):
    def both(options, **ours):
        ours = {"prompt": STORY_PROMPT, "max_tokens": 12, **ours}
        text = server.http.post("/v1/completions", json=ours).json()["choices"][0]["text"]
        reply = ask(server, "generate", prompt=STORY_PROMPT, raw=True, options={"num_predict": 12, **options})
        assert reply["response"] == text
        return text

    sampling = {"seed": 3, "temperature": 1.5, "top_k": 20, "top_p": 0.9, "min_p": 0.01, "presence_penalty": 0.5}
    both(sampling | {"num_ctx": 8, "num_gpu": 0, "mirostat": 0, "unheard_of": 1}, **sampling)
    assert "unheard_of" in server.log()
    greedy = {"temperature": 0, "repeat_penalty": 2}
    assert both(greedy | {"repeat_last_n": -1, "top_k": -1}, temperature=0, repetition_penalty=2) != STORY_GREEDY
    assert both(greedy | {"repeat_last_n": 1}, temperature=0, repetition_penalty=2, repetition_window=1) == STORY_GREEDY
    assert both(greedy | {"repeat_last_n": 0}, **greedy, repeat_last_n=0) == STORY_GREEDY


def test_the_limit_is_the_servers_or_none_and_a_special_token_is_a_stop(puppet):
    def generate(**options):
        return ask(puppet, "generate", prompt="a", raw=True, options=options)

    endless = {"logit_bias": saying("Sure")["logit_bias"]}
    assert generate(**endless)["eval_count"] == generate(**endless, num_predict=0)["eval_count"] == 9
    for limit in (-1, -2, 10**6):
        reply = generate(**endless, num_predict=limit)
        assert reply["prompt_eval_count"] + reply["eval_count"] == CONTEXT_LENGTH
    assert generate(**saying("Sure", "<unk>", "Hmm"), stop=["<unk>"])["response"] == "Sure"
    for end in ("<unk>", "Hmm"):
        stops = {"stop": ["<unk>"], "stop_token_ids": [VOCABULARY["Hmm"]]}
        assert generate(**saying("Sure", end, "!?"), **stops)["eval_count"] == 2


@pytest.mark.parametrize("shape", ["json", CITY])
def test_a_format_is_enforced(server, shape):
    options = {"temperature": 0, "num_predict": 60}
    reply = ask(server, "generate", prompt='Reply with {"city": "Oslo", "n": 1}.', format=shape, options=options)
    assert isinstance(answer := json.loads(reply["response"]), dict)
    assert shape == "json" or answer in ({"city": "Oslo"}, {"city": "Lima"})


def test_thoughts_and_whole_calls_are_apart_from_the_text(puppet):
    request = {"messages": HELLO, "tools": TOOLS, "options": saying(*THOUGHT, "Sure", *CLOCK_CALL, *WEATHER_CALL, END)}
    said = [line["message"] for line in json_lines(puppet.http.post("/api/chat", json=request))]
    whole = ask(puppet, "chat", **request)
    assert whole["done_reason"] == "stop"
    for messages in (said, [whole["message"]]):
        assert ["".join(each.get(key, "") for each in messages) for key in ("thinking", "content")] == ["Hmm", "Sure"]
        assert [call["function"] for each in messages for call in each.get("tool_calls", ())] == [
            {"index": 0, "name": "clock", "arguments": {}},
            {"index": 1, "name": "weather", "arguments": {"days": 2, "city": "Oslo"}},
        ]
    reply = ask(puppet, "generate", prompt="a", options=saying(*THOUGHT, "Sure", END))
    assert (reply["thinking"], reply["response"]) == ("Hmm", "Sure")


@pytest.mark.parametrize(("tokens", "end"), [(WEATHER_CALL[:1], '"Os'), (BROKEN_CALL, "[7]")])
def test_a_call_that_cannot_be_run_comes_as_text(puppet, tokens, end):
    message = ask(puppet, "chat", messages=HELLO, tools=TOOLS, options=saying(*tokens) | {"num_predict": 1})["message"]
    assert "tool_calls" not in message
    assert end in message["content"]


@pytest.mark.parametrize(
    ("think", "variables"),
    [
        (None, {}),
        (True, {}),
        (False, {"enable_thinking": False, "reasoning_effort": "none"}),
        ("max", {"reasoning_effort": "max"}),
    ],
)
def test_think_reaches_the_template(puppet, think, variables):
    reply = ask(puppet, "chat", messages=HELLO, think=think)
    assert reply["prompt_eval_count"] == count(puppet, HELLO, chat_template_kwargs=variables)


def test_a_last_message_of_the_assistants_is_continued(puppet):
    messages = [*HELLO, {"role": "Assistant", "content": "Once"}]
    expected = count(puppet, [*HELLO, {"role": "assistant", "content": "Once"}], continue_final_message=True)
    assert ask(puppet, "chat", messages=messages)["prompt_eval_count"] == expected


def test_results_find_their_calls_by_id_by_name_or_by_order():
    for seed in range(100):
        rng = random.Random(seed)
        clue, names = rng.choice(["tool_call_id", "tool_name", None]), rng.sample("abcde", rng.randint(1, 5))
        calls = [{"id": name * (clue == "tool_call_id"), "function": {"name": name}} for name in names]
        order = rng.sample(names, len(names)) if clue else names
        results = [{"role": "tool", "content": name, **({clue: name} if clue else {})} for name in order]
        given = [Message(**each) for each in [{"role": "assistant", "tool_calls": calls}, *results] * 2]
        messages = translate_messages(given)
        called = {call["id"]: call["function"]["name"] for each in messages for call in each.get("tool_calls", ())}
        answers = [each for each in messages if each["role"] == "tool"]
        assert [called[each["tool_call_id"]] for each in answers] == [each["name"] for each in answers] == order * 2
        assert translate_messages(given[: len(names) + 1]) == messages[: len(names) + 1]


def test_a_context_goes_on_with_the_conversation(puppet):
    first = ask(puppet, "generate", system="é😀", prompt="a", options=saying("Sure", END))
    second = json_lines(puppet.http.post("/api/generate", json={"prompt": "time", "context": first["context"]}))[-1]
    turns = [("system", "é😀"), ("user", "a"), ("assistant", "Sure"), ("user", "time")]
    assert second["prompt_eval_count"] == count(puppet, [{"role": role, "content": text} for role, text in turns])
    for context in ([1, 2, 3], first["context"][:-1], [*first["context"], 999]):
        assert "context" in ollama_refusal(puppet.http.post("/api/generate", json={"prompt": "a", "context": context}))


@pytest.mark.parametrize("prompt", ["a", ""])
def test_a_suffix_is_a_gap_to_fill(puppet, prompt):
    reply = ask(puppet, "generate", prompt=prompt, suffix="b", options=saying("Sure", INFILL[3]))
    other = puppet.http.post("/infill", json={"input_prefix": prompt, "input_suffix": "b"}).json()
    assert (reply["response"], reply["prompt_eval_count"]) == ("Sure", other["tokens_evaluated"])


LONG = "z" * 2 * CONTEXT_LENGTH


@pytest.mark.parametrize(
    ("route", "fields"),
    [
        ("chat", {"messages": [{"role": "user", "content": LONG}]}),
        ("generate", {"prompt": LONG}),
        ("generate", {"prompt": LONG, "raw": True}),
        ("generate", {"prompt": "a", "suffix": LONG}),
    ],
)
def test_a_long_input_is_cut_only_on_request(puppet, route, fields):
    assert "context length" in ollama_refusal(puppet.http.post(f"/api/{route}", json=fields))
    for num_ctx, window in [(100, 100), (10**6, CONTEXT_LENGTH)]:
        reply = ask(puppet, route, **fields, truncate=True, options={"num_ctx": num_ctx, "num_predict": 4})
        assert reply["prompt_eval_count"] == window - 4


def test_truncation_leaves_a_question_that_fits_whole(puppet):
    messages = [{"role": "system", "content": "z" * 40}, {"role": "user", "content": "z" * 20}]
    for route, fields in [("chat", {"messages": messages}), ("generate", {"prompt": "z" * 60, "raw": True})]:
        whole = ask(puppet, route, **fields)["prompt_eval_count"]
        assert ask(puppet, route, **fields, truncate=True, options={"num_ctx": whole + 1})["prompt_eval_count"] == whole


def test_truncation_drops_the_oldest_turns_first(puppet):
    system, old = (
        {"role": "system", "content": "a"},
        [{"role": role, "content": LONG} for role in ("user", "assistant")],
    )
    reply = ask(puppet, "chat", messages=[system, *old, *HELLO], truncate=True)
    assert reply["prompt_eval_count"] == count(puppet, [system, *HELLO])


@pytest.mark.parametrize(
    ("route", "fields", "word"),
    [
        ("generate", {"template": "{{ .Prompt }}"}, "template"),
        ("generate", {"images": ["aGk="]}, "takes only text"),
        ("generate", {"images": ["aGk="], "raw": True}, "images needs the chat template"),
        ("chat", {"images": ["aGk="]}, "belong in a message"),
        ("chat", {"messages": [{"role": "user", "images": ["aGk="]}]}, "takes only text"),
        ("chat", {"shift": True}, "shift"),
        ("chat", {"think": True}, "does not support thinking"),
        ("generate", {"prompt": "", "messages": None, "think": "low"}, "does not support thinking"),
        ("chat", {"format": "yaml"}, "format"),
        ("chat", {"keep_alive": "soon"}, "keep_alive must be seconds"),
        ("chat", {"options": {"mirostat": 2}}, "mirostat"),
        ("chat", {"options": {"repeat_penalty": -1}}, "repeat_penalty"),
        ("chat", {"options": {"num_predict": "9"}}, "options.num_predict"),
        ("generate", {"raw": True, "system": "Be brief."}, "system"),
        ("generate", {"suffix": "b"}, "suffix"),
        ("generate", {"prompt": "", "messages": None, "keep_alive": "0s"}, "openllm serve"),
        ("generate", {"prompt": ""}, "reads prompt, and not messages"),
        ("chat", {"messages": []}, "reads messages, and not prompt"),
        ("embed", {"messages": None}, "reads input, and not prompt"),
        ("embeddings", {"prompt": "", "messages": None, "input": "a"}, "reads prompt, and not input"),
        ("chat", {"messages": [{"role": "assistant", "tool_calls": [{"function": {"name": "a"}}] * 513}]}, "512"),
        ("show", {}, "model"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(server, route, fields, word):
    assert word in ollama_refusal(server.http.post(f"/api/{route}", json={"prompt": "a", "messages": HELLO} | fields))


def test_every_error_has_ollamas_shape(server, puppet):
    assert "nothing" in ollama_refusal(server.http.post("/api/chat", json={"model": "nothing"}), 404)
    assert "/api/create" in ollama_refusal(server.http.post("/api/create", json={}), 404)
    assert "--allow-pull" in ollama_refusal(server.http.post("/api/pull", json={"model": SMOLLM}), 403)
    assert "--allow-pull" in ollama_refusal(server.http.request("DELETE", "/api/delete", json={"name": SMOLLM}), 403)
    foreign = server.http.request("DELETE", "/api/delete", headers={"Sec-Fetch-Site": "cross-site"})
    assert "--cors" in ollama_refusal(foreign, 403)
    *lines, last = json_lines(puppet.http.post("/api/generate", json={"prompt": "a", "options": failing_after("Sure")}))
    assert ([line["response"] for line in lines], list(last)) == (["Sure"], ["error"])


@pytest.mark.parametrize("route", ["chat", "generate"])
def test_an_empty_request_only_loads_as_gos_client_sends_it(server, route):
    empty = {
        "model": SMOLLM,
        "prompt": "",
        "suffix": "",
        "system": "",
        "template": "",
        "messages": None,
        "options": None,
    }
    reply = server.http.post(f"/api/{route}", json=empty | {"keep_alive": "5m0s"}).json()
    assert (reply["done"], reply["done_reason"]) == (True, "load")


def test_a_client_that_leaves_ends_its_work(server):
    options = {"num_predict": 8000, "ignore_eos": True}
    check_hang_up(server, "/api/generate", {"prompt": STORY_PROMPT, "options": options})


def test_embeddings(server):
    texts = ["The cat sat.", "Taxes are due."]
    expected = server.http.post("/v1/embeddings", json=texts).json()
    reply = ask(server, "embed", model=f"{MINILM}:latest", input=texts)
    assert reply["prompt_eval_count"] == expected["num_tokens"]
    assert reply["embeddings"] == [pytest.approx(vector, abs=1e-5) for vector in expected["embeddings"]]
    assert ask(server, "embeddings", prompt=texts[0])["embedding"] == pytest.approx(reply["embeddings"][0], abs=1e-5)
    [short] = ask(server, "embed", input=texts[0], dimensions=8)["embeddings"]
    assert (len(short), math.hypot(*short)) == (8, pytest.approx(1))
    assert (ask(server, "embed", input=[])["embeddings"], ask(server, "embeddings")["embedding"]) == ([], [])
    assert "truncation" in ollama_refusal(server.http.post("/api/embed", json={"input": "cat " * 600}))
    assert ask(server, "embed", input="cat " * 600, truncate=True)["prompt_eval_count"] == 256


def test_the_lists_and_the_version(server):
    [stored], [running] = (server.http.get(f"/api/{route}").json()["models"] for route in ("tags", "ps"))
    assert stored["name"] == stored["model"] == running["name"] == f"{SMOLLM}:latest"
    assert re.fullmatch("[0-9a-f]{64}", stored["digest"])
    details = [stored["details"][key] for key in ("format", "family", "parameter_size", "quantization_level")]
    assert details == ["safetensors", "llama", "134.5M", "BF16"]
    assert min(stored["size"], running["size"]) > 2 * 134e6
    assert (running["context_length"], datetime.fromisoformat(running["expires_at"]).year > 2100) == (8192, True)
    assert re.fullmatch(r"\d+\.\d+\.\d+", server.http.get("/api/version").json()["version"])


def test_show_tells_continue_what_it_looks_for(server, puppet):
    plain, coder = ask(server, "show", model=SMOLLM, verbose=True), ask(puppet, "show", name="puppet")
    assert (plain["capabilities"], ".Suffix" in plain["template"]) == (["completion", "tools"], False)
    assert (coder["capabilities"][2:], ".Suffix" in coder["template"]) == (["insert", "thinking"], True)
    assert {f"num_ctx {CONTEXT_LENGTH}", "num_predict 9", 'stop "!?Sure"'} <= set(coder["parameters"].splitlines())
    assert (plain["model_info"]["llama.context_length"], plain["model_info"]["llama.embedding_length"]) == (8192, 576)
    assert {"name": "model.norm.weight", "type": "BF16", "shape": [576]} in plain["tensors"]


def test_a_code_model_with_only_ollamas_template_fills_gaps_and_refuses_chats(tmp_path, monkeypatch):
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path))
    pull_into(tmp_path, model=coder_weights())
    requests = [
        ("show", {}),
        ("generate", {"suffix": "b"}),
        ("generate", {"raw": True}),
        ("generate", {}),
        ("chat", {}),
    ]
    common = {"model": "ollama:tiny", "prompt": "a", "messages": HELLO, "stream": False}

    async def ask_all(llm):
        transport = httpx.ASGITransport(create_app(llm, ServerSettings()))
        async with httpx.AsyncClient(transport=transport, base_url="http://localhost") as client:
            return [await client.post(f"/api/{route}", json=common | fields) for route, fields in requests]

    with LLM("ollama:tiny", max_new_tokens=1, threads=1) as llm:
        llm.load()
        shown, filled, continued, *chats = asyncio.run(ask_all(llm))
    assert (shown.json()["capabilities"], ".Suffix" in shown.json()["template"]) == (["completion", "insert"], True)
    assert [reply.json()["prompt_eval_count"] for reply in (filled, continued)] == [4, 1]
    assert all("--chat-template" in ollama_refusal(reply) for reply in chats)


def test_show_takes_what_a_session_has_set(puppet):
    shown = ask(puppet, "show", model="puppet", system="Be brief.", options={"num_predict": 3})
    assert (shown["system"], re.findall("num_predict .*", shown["modelfile"])) == ("Be brief.", ["num_predict 3"])


def test_the_root_is_a_health_check_unless_a_browser_asks(puppet):
    with httpx.Client(base_url=puppet.address, trust_env=False) as stranger:
        assert (stranger.get("/").text, stranger.head("/").status_code) == ("Ollama is running", 200)
        assert stranger.get("/", headers={"Accept": "text/html,*/*;q=0.8"}).headers["location"] == "chat"
