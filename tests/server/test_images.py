"""SmolVLM reads a word from a picture on every way in. The picture is always the same, so a process encodes it once."""

import base64
import io
import json
import random
from contextlib import ExitStack

import anthropic
import grpc
import openai
import pytest
from langchain_core.messages import HumanMessage
from llama_index.core.base.llms.types import ChatMessage, ImageBlock, TextBlock
from PIL import Image

import openllm as library
from openllm.integrations.langchain import ChatOpenLLM
from openllm.integrations.llama_index import OpenLLM
from openllm.server.http.dialects.ollama.messages import Message, translate_messages
from openllm.server.limits import MAX_BODY_BYTES
from openllm.text.images.picture import DEFAULT_CAPS
from openllm.text.templates.content import pieces_in
from openllm_client import AsyncHTTPClient, GrpcClient, HTTPClient
from openllm_core.exceptions import UnsupportedError, ValidationError
from tests.support.clients import open_client
from tests.support.frameworks import no_tracing  # noqa: F401
from tests.support.grpc_server import GrpcServerProcess, pb, refusal
from tests.support.pictures import drawn_word, png, shade, turn
from tests.support.program import on_terminal, openllm, until_exit
from tests.support.server import PATIENCE, ServerProcess
from tests.support.sight import one_tile_smolvlm

WORD = "HELLO"
QUESTION = "What word is in the picture?"
GREEDY = {"temperature": 0, "max_new_tokens": 12}
FLAGS = ("--temperature", 0, "--max-new-tokens", 12)
CHAT = "/v1/chat/completions"

SIGN = png(drawn_word(WORD))


def encoded(data):
    return base64.b64encode(data).decode()


DATA = encoded(SIGN)
URL = f"data:image/png;base64,{DATA}"


def says_it(text):
    return WORD.lower() in text.lower()


def heavy(num_bytes, seed=0):
    """A small image in a file as large as a photo's."""
    return shade(seed) + random.Random(seed).randbytes(num_bytes)


def asking(*parts, text="text"):
    return [{"role": "user", "content": [*parts, {"type": text, "text": QUESTION}]}]


def chat_body(*urls):
    return {"messages": asking(*({"type": "image_url", "image_url": {"url": url}} for url in urls))}


BODIES = {
    **dict.fromkeys([CHAT, "/tokenize", "/v1/helpers/messages"], chat_body),
    "/v1/responses": lambda url: {"input": asking({"type": "input_image", "image_url": url}, text="input_text")},
    **dict.fromkeys(
        ["/v1/messages", "/v1/messages/count_tokens"],
        lambda url: {"messages": asking({"type": "image", "source": {"type": "url", "url": url}})},
    ),
    "/api/chat": lambda url: {"messages": [{"role": "user", "content": QUESTION, "images": [url]}], "stream": False},
    "/api/generate": lambda url: {"prompt": QUESTION, "images": [url], "stream": False},
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return str(one_tile_smolvlm(tmp_path_factory.mktemp("models") / "smolvlm"))


@pytest.fixture(scope="module")
def sign(tmp_path_factory):
    (path := tmp_path_factory.mktemp("pictures") / "my sign.png").write_bytes(SIGN)
    return path


@pytest.fixture(scope="module")
def seer(model):
    with ServerProcess(model, served_model_name=["seer"], max_images=5, **GREEDY) as process:
        yield process


@pytest.fixture(scope="module")
def client(seer):
    with openai.OpenAI(base_url=f"{seer.address}/v1", api_key="unused", timeout=PATIENCE, max_retries=0) as client:
        yield client


def problem(response, status=400):
    assert response.status_code == status, response.text[:300]
    error = response.json()["error"]
    return error if isinstance(error, str) else error["message"]


def test_a_client_can_tell_which_model_sees(seer, server):
    caps = {"max_count": 5, "max_bytes": DEFAULT_CAPS.max_bytes, "max_pixels": DEFAULT_CAPS.max_pixels}
    for each, expected in ((seer, caps), (server, None)):
        listed = each.http.get("/v1/models").json()["data"][0]
        shown = each.http.post("/api/show", json={"model": listed["id"]}).json()
        assert listed["images"] == expected
        assert each.http.get("/v1/metadata").json()["supports_images"] == bool(expected)
        assert ("vision" in shown["capabilities"]) == bool(expected)
    settings = json.loads(openllm("connect", "opencode", "--endpoint", seer.address).ok)
    assert settings["provider"]["openllm"]["models"]["seer"]["modalities"]["input"] == ["text", "image"]


def test_chat_completions_and_the_second_question_is_cached(seer, client):
    messages = asking({"type": "image_url", "image_url": {"url": URL, "detail": "low"}})
    first = client.chat.completions.create(model="seer", messages=messages)
    text = first.choices[0].message.content
    assert says_it(text)
    chunks = client.chat.completions.create(model="seer", messages=messages, stream=True)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == text
    assert seer.http.post("/tokenize", json={"messages": messages}).json()["count"] == first.usage.prompt_tokens > 64

    messages += [{"role": "assistant", "content": text}, {"role": "user", "content": "And its colour?"}]
    second = client.chat.completions.create(model="seer", messages=messages, max_tokens=1)
    assert second.usage.prompt_tokens_details.cached_tokens >= 64


def test_responses_keep_an_image_for_later_turns(client):
    image = {"type": "input_image", "image_url": URL, "detail": "auto"}
    asked = asking(image, text="input_text")
    first = client.responses.create(model="seer", input=asked)
    assert says_it(first.output_text)
    again = {"role": "user", "content": "Say that word again."}
    second = client.responses.create(model="seer", input=[again], previous_response_id=first.id)
    whole = client.responses.create(model="seer", input=[*asked, *first.output, again])
    assert (second.output_text, second.usage.input_tokens) == (whole.output_text, whole.usage.input_tokens)


def tool_bodies(url):
    call = {"type": "function_call", "call_id": "a", "name": "look", "arguments": "{}"}
    output = {"type": "function_call_output", "call_id": "a", "output": [{"type": "input_image", "image_url": url}]}
    use = {"type": "tool_use", "id": "a", "name": "look", "input": {}}
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": url.partition(",")[2]}}
    result = {"type": "tool_result", "tool_use_id": "a", "content": [image]}
    question = {"role": "user", "content": QUESTION}
    turns = [question, {"role": "assistant", "content": [use]}, *asking(result)]
    return {"/v1/responses": {"input": [question, call, output, question]}, "/v1/messages": {"messages": turns}}


@pytest.mark.parametrize("route", tool_bodies(URL))
def test_a_tools_image_is_seen_or_else_left_out(seer, server, route):
    body = tool_bodies(URL)[route]
    assert says_it(seer.http.post(route, json=body).raise_for_status().text)
    assert server.http.post(route, json=body | {"max_tokens": 1, "max_output_tokens": 1}).is_success


def test_messages(seer):
    messages = asking({"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": DATA}})
    with anthropic.Anthropic(base_url=seer.address, api_key="unused", timeout=PATIENCE) as client:
        reply = client.messages.create(model="seer", messages=messages, max_tokens=12)
        count = client.messages.count_tokens(model="seer", messages=messages).input_tokens
    assert says_it(reply.content[0].text)
    assert count == reply.usage.input_tokens + reply.usage.cache_read_input_tokens


def test_ollamas_routes(seer):
    def post(route, **fields):
        return seer.http.post(route, json=BODIES[route](DATA) | fields).raise_for_status().json()

    chat, generated = post("/api/chat"), post("/api/generate")
    assert says_it(generated["response"]) and chat["message"]["content"] == generated["response"]
    assert post("/api/generate", prompt="")["done_reason"] != "load"
    assert b"An image was here" in bytes(generated["context"][1:])

    old = [{"role": "user", "images": [encoded(shade(0))]}, {"role": "assistant", "content": "Black."}]
    messages = [*old, *BODIES["/api/chat"](DATA)["messages"]]
    shortened = post("/api/chat", messages=messages, truncate=True, options={"num_ctx": 140})
    assert shortened["prompt_eval_count"] == chat["prompt_eval_count"]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("x", ["b", "cc", "x"]),
        ("x[img]y", ["cc", "x", "b", "y"]),
        ("[img-2]x[img]", ["cc", "x", "b"]),
        ("[img-0][img-1][img-1][img][img]", ["[img-0]", "b", "[img-1]", "cc", "[img]"]),
    ],
)
def test_ollamas_marks_place_images(text, expected):
    messages = [Message(role="user", images=["a"]), Message(role="user", content=text, images=["b", "cc"])]
    pieces = pieces_in(translate_messages(messages)[1]["content"])
    assert [each if isinstance(each, str) else {1: "b", 2: "cc"}[each.size] for each in pieces] == expected


def test_base64_as_people_send_it(seer):
    data = SIGN + b"\xfb\xff" * 3 + b"\0" * ((1 - len(SIGN)) % 3)
    plain = encoded(data)
    assert plain.endswith("==") and {"+", "/"} <= set(plain)
    forms = [
        plain,
        base64.encodebytes(data).decode().replace("\n", "\r\n"),
        base64.urlsafe_b64encode(data).decode().rstrip("="),
    ]
    heads = ["", "data:image/jpeg;base64,", "data:;base64,", "DATA:image/png;charset=utf-8;BASE64,"]
    bodies = [chat_body(head + form) for head in heads for form in forms]
    bodies.append(chat_body(heads[1] + plain.replace("+", "%2B").replace("=", "%3D")))
    parts = [{"type": "image_url", "image_url": URL}, {"type": "image", "url": URL}, {"type": "image", "base64": DATA}]
    bodies += [{"messages": asking(part)} for part in parts]
    bodies.append({"messages": [{"role": "user", "content": QUESTION, "images": [DATA]}]})
    expected = seer.http.post("/tokenize", json=chat_body(URL)).json()
    assert all(seer.http.post("/tokenize", json=body).json() == expected for body in bodies)


@pytest.mark.parametrize("route", BODIES)
def test_no_route_fetches_a_url_or_opens_a_path(seer, server, sign, route):
    for url in (f"{seer.address}/fetched.png", sign.as_uri(), str(sign), ""):
        assert "fetches no URL" in problem(seer.http.post(route, json=BODIES[route](url)))
    assert "fetched.png" not in seer.log()
    assert "takes only text" in problem(server.http.post(route, json=BODIES[route](URL)))


def test_nor_does_any_other_form(seer, sign):
    parts = [{"type": "image", key: str(sign)} for key in ("path", "url", "image", "base64")]
    bodies = [(CHAT, {"messages": asking(part)}) for part in parts]
    bodies += [
        (CHAT, {"messages": [{"role": "user", "images": [str(sign)]}]}),
        ("/v1/responses", {"input": asking({"type": "input_image", "file_id": "file-a"}, text="input_text")}),
        ("/v1/messages", {"messages": asking({"type": "image", "source": {"type": "file", "file_id": "a"}})}),
    ]
    for route, body in bodies:
        assert "fetches no URL" in problem(seer.http.post(route, json=body))


def test_bad_images_and_too_many_are_refused_and_no_data_is_logged(seer):
    Image.new("1", (9000, 9000)).save(huge := io.BytesIO(), "PNG")
    cases = {
        "limit of 5 images": [URL] * 6,
        "9000 x 9000 pixels": [encoded(huge.getvalue())],
        "Image 2 is not valid base64": [URL, URL + "!"],
        "is not a PNG": ["data:image/png;base64,aGk="],
        "cannot be decoded": [encoded(SIGN[: len(SIGN) // 2])],
    }
    for cause, urls in cases.items():
        assert cause in problem(seer.http.post(CHAT, json=chat_body(*urls)))
    assert DATA[:40] not in seer.log() and "Traceback" not in seer.log()


def test_several_photos_pass_and_as_much_text_does_not(seer, server):
    photos = [encoded(heavy(12_000_000, seed)) for seed in range(5)]
    assert seer.http.post("/tokenize", json=chat_body(*photos)).json()["count"] > 5 * 64
    for route, body in BODIES.items():  # This refusal shows that the body was read, and spares the model.
        assert "not valid base64" in problem(seer.http.post(route, json=body(photos[0] + "!")))
    assert "--max-image-bytes" in problem(seer.http.post(CHAT, json=chat_body(*photos[1:], encoded(heavy(2 * 10**7)))))
    assert "for images" in problem(seer.http.post(CHAT, content=b" " * (110 * 2**20)), 413)

    for filler in (photos[0], [0] * (MAX_BODY_BYTES // 2)):
        assert f"{MAX_BODY_BYTES} bytes." in problem(seer.http.post(CHAT, json=chat_body(URL) | {"user": filler}), 413)
    problem(seer.http.post("/v1/completions", json={"prompt": photos[0]}), 413)
    problem(server.http.post(CHAT, json=chat_body(photos[0])), 413)


def check_our_client(client, sign):
    assert client.metadata.supports_images
    text = client.chat([turn(sign, QUESTION)]).text
    assert says_it(text)
    for image in (SIGN, URL):
        assert "".join(delta.text for delta in client.chat_iterator([turn(image, QUESTION)])) == text
    assert client.chat([{"role": "user", "content": QUESTION, "images": [drawn_word(WORD)]}]).text == text
    assert client.helpers.messages([turn("a", heavy(12_000_000), "b", SIGN)]).count("<image>") == 2
    with pytest.raises(UnsupportedError, match="opens no path"):
        client.chat([turn(QUESTION) | {"images": [str(sign)]}])
    with pytest.raises(ValidationError, match="Cannot read the image"):
        client.chat([turn(sign.with_name("missing.png"))])


@pytest.mark.parametrize("kind", [HTTPClient, AsyncHTTPClient])
def test_our_http_clients(seer, sign, kind):
    with ExitStack() as stack:
        check_our_client(open_client(stack, kind, seer.address), sign)


def test_grpc(model, sign):
    with GrpcServerProcess(model, **GREEDY) as process, GrpcClient(process.address) as client:
        check_our_client(client, sign)
        message = pb.Message(role="user", parts=[{"image": SIGN}, {"text": QUESTION}])
        assert says_it(process.stub.Chat(pb.ChatRequest(conversation={"messages": [message]})).choices[0].text)
        message.content = "Both."
        conversation = pb.Conversation(messages=[message])
        assert "give one" in refusal(process.stub.RenderChat, conversation, grpc.StatusCode.INVALID_ARGUMENT)[0]
        with pytest.raises(ValidationError, match=f"limit of {MAX_BODY_BYTES} bytes"):
            client.chat([turn(SIGN, "a" * MAX_BODY_BYTES)])


def test_query(seer, sign):
    assert says_it(openllm("query", QUESTION, "--image", sign, "--endpoint", seer.address).ok)
    assert says_it(openllm("query", QUESTION, "--image", "-", "--endpoint", seer.address, stdin=SIGN).ok)


def test_run(model, sign):
    assert says_it(openllm("run", model, QUESTION, "--image", sign, *FLAGS).ok)
    assert "no image file" in openllm("run", model, QUESTION, "--image", "missing.png").error


def test_a_chat_in_the_terminal(model, sign):
    with on_terminal("run", model, *FLAGS) as terminal:
        for lines in ([f"'{sign}' {QUESTION}"], ["/clear", f"/image {sign}", QUESTION]):
            for line in lines:
                terminal.expect_exact("\x1b[?2004h")  # The line editor is ready.
                terminal.send(f"{line}\r")
            terminal.expect_exact("first after")
            assert says_it(terminal.before)
        terminal.expect_exact("\x1b[?2004h")
        terminal.sendeof()
        assert until_exit(terminal)[0] == 0


def test_a_batch_of_requests(model, sign, tmp_path):
    urls = [encoded(SIGN + bytes(MAX_BODY_BYTES)), str(sign)]
    lines = [json.dumps({"custom_id": str(n), "url": CHAT, "body": chat_body(url)}) for n, url in enumerate(urls)]
    (tmp_path / "in.jsonl").write_text("\n".join(lines))
    openllm("batch", model, tmp_path / "in.jsonl", tmp_path / "out.jsonl", *FLAGS)
    seen, refused = (json.loads(line)["response"] for line in (tmp_path / "out.jsonl").read_text().splitlines())
    assert says_it(seen["body"]["choices"][0]["message"]["content"])
    assert "opens no path" in refused["body"]["error"]["message"]


@pytest.fixture(scope="module", params=["served", "in process"])
def place(request, seer, model):
    if request.param == "served":
        yield {"address": seer.address}
    else:
        with library.LLM(model, **GREEDY) as llm:
            yield {"llm": llm}


def test_langchain(place, seer):
    chat = ChatOpenLLM(**place)
    blocks = [
        {"type": "image", "base64": DATA, "mime_type": "image/png"},
        {"type": "image", "base64": DATA},
        {"type": "image", "url": URL},
        {"type": "image", "source_type": "base64", "data": DATA, "mime_type": "image/png"},
        {"type": "image", "source_type": "url", "url": URL},
        {"type": "image_url", "image_url": {"url": URL, "detail": "high"}},
        {"type": "image_url", "image_url": URL},
        {"type": "input_image", "image_url": URL},
        {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": DATA}},
        {"image": {"format": "png", "source": {"bytes": SIGN}}},
        {"type": "media", "mime_type": "image/png", "data": SIGN},
        {"type": "media", "mime_type": "image/png", "data": DATA},
        {"type": "image", "image": SIGN},
    ]
    reply = chat.invoke([HumanMessage([blocks[0], QUESTION])])
    assert says_it(reply.text)
    counts = {chat.get_num_tokens_from_messages([HumanMessage([block, QUESTION])]) for block in blocks}
    assert counts == {reply.usage_metadata["input_tokens"]}
    for block in ({"type": "image", "url": f"{seer.address}/a.png"}, {"type": "image", "file_id": "a"}):
        with pytest.raises(UnsupportedError):
            chat.invoke([HumanMessage([block])])


def test_llama_index(place, seer, sign):
    llm = OpenLLM(**place)
    for block in (
        ImageBlock(image=SIGN),
        ImageBlock(image=io.BytesIO(SIGN)),
        ImageBlock(path=sign),
        ImageBlock(url=URL),
    ):
        assert says_it(llm.chat([ChatMessage(blocks=[block, TextBlock(text=QUESTION)])]).message.content)
    with pytest.raises(UnsupportedError, match="No other URL is fetched"):
        llm.chat([ChatMessage(blocks=[ImageBlock(url=f"{seer.address}/a.png")])])
