import json
from concurrent.futures import ThreadPoolExecutor

import attrs
import pydantic
import pytest
from openai.types import Model

from openllm.server.http.dialects import ROUTES, native
from openllm_client import HTTPClient
from openllm_core import AutoConfig, schemas
from tests.support.models import SMOLLM, STORY_GREEDY, STORY_PROMPT
from tests.support.wire import HELLO, KEY, events, refusal, strictly

GREEDY = {"max_new_tokens": 12, "temperature": 0}
STORY = {"prompt": STORY_PROMPT, "llm_config": GREEDY}


def generate(server, **body):
    response = server.http.post("/v1/generate", json=STORY | body)
    assert response.status_code == 200, response.text
    pydantic.TypeAdapter(native.Generation).validate_json(response.content, strict=True)
    return response.json()


@pytest.mark.parametrize(
    ("documented", "real"),
    [
        (native.Generation, schemas.GenerationOutput),
        (native.Chunk, schemas.CompletionChunk),
        (native.Metadata, schemas.MetadataOutput),
    ],
)
def test_the_documented_shapes_are_cores(documented, real):
    assert list(documented.__annotations__) == list(attrs.fields_dict(real))


def test_streamed_and_plain_agree(server):
    (plain,) = generate(server)["outputs"]
    deltas = events(server.http.post("/v1/generate_stream", json=STORY))
    chunks = [chunk for delta in deltas for chunk in delta["outputs"]]
    assert "".join(chunk["text"] for chunk in chunks) == plain["text"] == STORY_GREEDY
    assert [token for chunk in chunks for token in chunk["token_ids"]] == plain["token_ids"]
    assert all(chunk["token_ids"] for chunk in chunks)
    assert [delta["finished"] for delta in deltas] == [False] * (len(deltas) - 1) + [True]
    assert chunks[-1]["finish_reason"] == plain["finish_reason"] == "length"


def test_a_config_may_be_whole_nested_or_both(server):
    whole = json.loads(server.http.get("/v1/metadata").json()["configuration"])
    flat = whole["generation_config"] | {"use_cache": True, "num_beam_groups": 1}
    for config in ({"generation_config": GREEDY, "temperature": None}, whole | GREEDY, flat | GREEDY):
        assert generate(server, llm_config=config)["outputs"][0]["text"] == STORY_GREEDY


def test_stop_and_logprobs(server):
    (chunk,) = generate(server, stop="young", llm_config=GREEDY | {"logprobs": 1})["outputs"]
    assert (chunk["text"], chunk["stop_reason"]) == (", I was a ", "young")
    assert [[*row] for row in chunk["logprobs"]] == [[str(token)] for token in chunk["token_ids"]]


@pytest.mark.parametrize(
    ("config", "param"),
    [
        ({"temprature": 1}, "temprature"),
        ({"request_id": "a"}, "request_id"),
        ({"generation_config": []}, "generation_config"),
        ({"diversity_penalty": 1}, "diversity_penalty"),
        ({"logprobs": "21"}, "logprobs"),
    ],
)
def test_a_bad_setting_is_named(server, config, param):
    assert refusal(server.http.post("/v1/generate_stream", json=STORY | {"llm_config": config})).param == param


def test_metadata(server):
    metadata = server.http.post("/v1/metadata").json()
    assert metadata == server.http.get("/v1/metadata").json()
    assert (metadata["model_id"], metadata["backend"], metadata["timeout"]) == (SMOLLM, "pt", 3600)
    assert AutoConfig.for_model(metadata["model_name"])["start_name"] == "smollm"


def test_every_entry_point_sees_the_same_prompt(server):
    prompt = server.http.post("/v1/helpers/messages", json={"messages": HELLO, "add_generation_prompt": True})
    assert prompt.headers["content-type"].startswith("text/plain")
    assert prompt.text.endswith("Hello<|im_end|>\n<|im_start|>assistant\n")
    tokenized = server.http.post("/tokenize", json={"messages": HELLO, "return_token_strs": True}).json()
    assert tokenized["tokens"] == generate(server, prompt=prompt.text)["prompt_token_ids"]
    assert "".join(tokenized["token_strs"]) == prompt.text
    assert server.http.post("/detokenize", json={"tokens": tokenized["tokens"]}).json()["prompt"] == prompt.text
    usage = server.http.post("/v1/chat/completions", json={"messages": HELLO, "max_tokens": 1}).json()["usage"]
    assert (tokenized["count"], tokenized["max_model_len"]) == (usage["prompt_tokens"], 8192)


@pytest.mark.parametrize("tokens", [[-1], [49152], [2**70], ["a"]])
def test_detokenize_checks_its_ids(server, tokens):
    refusal(server.http.post("/detokenize", json={"tokens": tokens}))


def test_the_agent_route(server):
    body = {"inputs": STORY_PROMPT, "parameters": {"max_new_tokens": 12, "do_sample": False, "stop": [" man"]}}
    assert server.http.post("/hf/agent", json=body).json() == [{"generated_text": ", I was a young"}]


def test_the_openapi_document_covers_every_route(server):
    document = server.http.get("/docs.json").json()
    listed = {(path, method.upper()) for path, methods in document["paths"].items() for method in methods}
    assert listed == {(route.path.replace(":path", ""), method) for route in ROUTES for method in route.methods}
    targets = {part.split('"')[0] for part in json.dumps(document).split("#/components/schemas/")[1:]}
    assert {"ChatRequest", "ChatCompletionChunk"} < targets <= document["components"]["schemas"].keys()


def test_the_default_length_reaches_every_route(guarded):
    replies = [
        guarded.http.post(path, json={"ignore_eos": True, **body}).json()
        for path, body in [("/v1/completions", {"prompt": "a"}), ("/v1/chat/completions", {"messages": HELLO})]
    ]
    assert [reply["usage"]["completion_tokens"] for reply in replies] == [5, 5]
    with HTTPClient(guarded.address, api_key=KEY) as client:
        assert len(client.generate("a", ignore_eos=True).outputs[0].token_ids) == 5


def test_served_names_and_adapters_are_models(guarded):
    models = [strictly(Model, model) for model in guarded.http.get("/v1/models").json()["data"]]
    expected = [("smol", None), (SMOLLM, None), ("pirate", "smol"), ("poet", "smol")]
    assert [(model.id, model.parent) for model in models] == expected
    assert guarded.http.get(f"/v1/models/{SMOLLM}").json()["id"] == SMOLLM
    assert guarded.http.get("/v1/adapters").json() == [{"name": name, "type": "lora"} for name in ("pirate", "poet")]


def test_each_name_leads_to_its_own_weights(guarded):
    def complete(model):
        body = {"model": model, "prompt": "The ship sailed on. " * 40, "temperature": 0, "logprobs": 0}
        reply = guarded.http.post("/v1/completions", json=body).json()
        assert reply["model"] == model
        return reply["choices"][0]["logprobs"]["token_logprobs"]

    names = ["smol", "pirate", "poet", SMOLLM.replace("/", "--")]
    solo = [complete(name) for name in names]
    assert len({round(logprobs[0], 4) for logprobs in solo}) == 3
    assert solo[0] == pytest.approx(solo[3], abs=1e-4)
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(complete, names)) == [pytest.approx(logprobs, abs=1e-4) for logprobs in solo]
    config = {"temperature": 0, "logprobs": 0}
    native_reply = generate(guarded, prompt="The ship sailed on. " * 40, adapter_name="poet", llm_config=config)
    assert native_reply["outputs"][0]["cumulative_logprob"] == pytest.approx(sum(solo[2]), abs=1e-3)


def test_an_unknown_adapter_is_never_the_base_model(guarded):
    refusal(guarded.http.post("/v1/generate", json=STORY | {"adapter_name": "clown"}), 404)
    refusal(guarded.http.post("/v1/completions", json={"model": "clown", "prompt": "a"}), 404)
    refusal(guarded.http.get("/v1/models/clown"), 404)


def test_a_subclass_keeps_its_hooks_when_served(faulty):
    assert generate(faulty, prompt="Hello, $NAME")["prompt"] == "Hello, Ada"
