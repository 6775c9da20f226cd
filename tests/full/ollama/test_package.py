"""The `ollama` package."""

import asyncio
import json
from datetime import UTC, datetime, timedelta

import ollama
import pydantic
import pytest

from tests.support.models import SMOLLM
from tests.support.server import eventually
from tests.support.tiny import tiny_checkpoint

QUESTION = "What is the capital of France?"
MESSAGES = [{"role": "user", "content": QUESTION}]


@pytest.fixture
def client(server, client_of):
    return client_of(server)


def loaded(client):
    return {model.model: model for model in client.ps().models}


def test_chat_and_generate_agree_whole_streamed_and_async(server, client):
    async def ask():
        async with ollama.AsyncClient(server.address, trust_env=False) as other:
            return [part async for part in await other.chat("chat", MESSAGES, stream=True)]

    reply = client.chat("chat:latest", MESSAGES)
    assert "Paris" in reply.message.content
    assert (reply.model, reply.done_reason) == ("chat:latest", "stop")
    assert 0 < reply.eval_duration < reply.total_duration
    assert "".join(part.message.content for part in asyncio.run(ask())) == reply.message.content
    assert "".join(part.response for part in client.generate("chat", QUESTION, stream=True)) == reply.message.content


def test_a_context_is_the_conversation(client):
    first = client.generate("chat", QUESTION)
    messages = [*MESSAGES, {"role": "assistant", "content": first.response}, {"role": "user", "content": "And Italy?"}]
    second = client.generate("chat", "And Italy?", context=first.context)
    assert second.response == client.chat("chat", messages).message.content


def test_a_schema_and_logprobs(client):
    class Capital(pydantic.BaseModel):
        city: str = pydantic.Field(max_length=20)

    reply = client.chat("chat", MESSAGES, format=Capital.model_json_schema(), logprobs=True, top_logprobs=2)
    assert "Paris" in Capital.model_validate_json(reply.message.content).city
    assert "".join(token.token for token in reply.logprobs) == reply.message.content
    assert {len(token.top_logprobs) for token in reply.logprobs} == {2}


def test_embeddings(client, embedder):
    cat, kitten, taxes = client.embed(embedder, ["A cat sleeps.", "A kitten naps.", "Taxes are due."]).embeddings
    near, far = (sum(a * b for a, b in zip(cat, other, strict=True)) for other in (kitten, taxes))
    assert near > far + 0.3
    assert client.embeddings(embedder, "A cat sleeps.").embedding == pytest.approx(cat, abs=1e-5)
    with pytest.raises(ollama.ResponseError, match="truncation"):
        client.embed(embedder, "cat " * 600)
    assert client.embed(embedder, "cat " * 600, truncate=True).prompt_eval_count == 256


def test_list_ps_and_show(client):
    assert client.generate("chat").done_reason == "load"
    listed = {model.model: model for model in client.list().models}
    assert listed["chat:latest"].details.family == "llama"
    assert loaded(client)["chat:latest"].digest == listed["chat:latest"].digest
    shown = client.show("chat")
    assert ("<|im_start|>" in shown.template, shown.modelinfo["llama.block_count"]) == (True, 30)


@pytest.mark.parametrize("stream", [False, True])
def test_errors(client, stream):
    for fields, status, word in [({"model": "nothing"}, 404, "nothing"), ({"template": "x"}, 400, "template")]:
        with pytest.raises(ollama.ResponseError) as caught:
            list(client.generate(**{"model": "chat", "prompt": "Hi", "stream": stream} | fields))
        assert (caught.value.status_code, word in caught.value.error) == (status, True)


def test_keep_alive_decides_the_stay_and_nothing_else_reloads(served, client_of):
    client, short = client_of(served), {"num_predict": 1}
    client.chat("chat", MESSAGES, keep_alive="2h", options=short)
    assert timedelta(hours=1) < loaded(client)["chat:latest"].expires_at - datetime.now(UTC) <= timedelta(hours=2)
    num_loads = served.log().count("Loading chat")
    client.chat("chat", MESSAGES, keep_alive=-1, options=short | {"num_ctx": 777})
    assert loaded(client)["chat:latest"].expires_at.year > 2100
    assert served.log().count("Loading chat") == num_loads > 0
    client.chat("chat", MESSAGES, keep_alive=0, options=short)
    eventually(lambda: "chat:latest" not in loaded(client))
    assert (client.show("chat").capabilities[0], client.show("minilm").capabilities) == ("completion", ["embedding"])
    assert "chat:latest" not in loaded(client)
    assert client.chat("chat").done_reason == "load"
    assert client.chat("chat", keep_alive=0).done_reason == "unload"
    assert "chat:latest" not in loaded(client)


def test_a_model_in_ollamas_folder_keeps_its_name_and_its_modelfile(served, client_of):
    client = client_of(served)
    [details] = [model.details for model in client.list().models if model.model == "tiny:1b"]
    assert (details.format, details.family, details.parameter_size[-1]) == ("gguf", "llama", "K")
    shown = served.http.post("/api/show", json={"name": "tiny:1b", "verbose": True}).json()
    assert (shown["system"], "repeat_last_n 9" in shown["parameters"]) == ("Be brief.", True)
    assert "token_embd.weight" in [tensor["name"] for tensor in shown["tensors"]]
    counts = [
        client.generate("tiny:1b", "a", system=system, options={"num_predict": 1}).prompt_eval_count
        for system in ("", "Be brief.", "B")
    ]
    assert counts[0] == counts[1] > counts[2]


def test_a_model_without_a_template_continues_its_prompt(served, client_of):
    assert client_of(served).generate("plain", "Hello", options={"num_predict": 1}).prompt_eval_count == 1


def test_granite_calls_a_function_and_reads_its_result_without_ids(served, client_of):
    def get_temperature(city: str) -> str:
        """Get the current temperature in a city.

        Args:
            city: The name of the city
        """
        return json.dumps({"city": city, "celsius": 23})

    client, messages = client_of(served), [{"role": "user", "content": "What is the temperature in Oslo now?"}]
    request = {"tools": [get_temperature], "options": {"num_predict": 60}}
    reply = client.chat("granite", messages, **request)
    [call] = reply.message.tool_calls
    assert (call.function.name, call.function.arguments) == ("get_temperature", {"city": "Oslo"})
    messages += [reply.message, {"role": "tool", "content": get_temperature(**call.function.arguments)}]
    assert "23" in client.chat("granite", messages, **request).message.content


def test_granite_fills_a_gap_on_every_route(served, client_of):
    prefix, suffix = "def area(width, height):\n    ", "\n    return result\n"
    client = client_of(served)
    assert ".Suffix" in client.show("granite").template
    reply = client.generate("granite", prefix, suffix=suffix, options={"num_predict": 60})
    names = {}
    exec(prefix + reply.response + suffix, names)
    assert (names["area"](3, 4), reply.done_reason) == (12, "stop")
    request = {"model": "granite", "n_predict": 60}
    completion = served.http.post("/v1/completions", json=request | {"prompt": prefix, "suffix": suffix}).json()
    infill = served.http.post("/infill", json=request | {"input_prefix": prefix, "input_suffix": suffix}).json()
    assert completion["choices"][0]["text"] == infill["content"] == reply.response


def test_pull_and_delete_by_the_package_and_by_the_program(served, client_of, run, hub, tmp_path):
    folder = tiny_checkpoint(tmp_path / "tiny", "llama", tokenizer=SMOLLM)
    for name in ("acme/one", "acme/two"):
        hub.add(name, {file.name: file.read_bytes() for file in folder.iterdir()})
    client = client_of(served)
    *steps, last = client.pull("hf.co/acme/one:latest", stream=True)
    assert (steps[-1].completed, last.status) == ((folder / "model.safetensors").stat().st_size, "success")
    assert client.pull("acme/one").status == "success"
    assert "success" in run(served, "pull", "acme/two").stderr
    assert {"acme/one:latest", "acme/two:latest"} <= {model.model for model in client.list().models}
    assert client.generate("acme/one", "Hi", options={"num_predict": 2}).eval_count == 2
    assert client.delete("acme/one").status == "success"
    assert "deleted" in run(served, "rm", "acme/two").stdout
    assert not [model for model in client.list().models if "acme" in model.model]
    for name in (str(folder), "acme/none"):
        with pytest.raises(ollama.ResponseError):
            list(client.pull(name, stream=True))
