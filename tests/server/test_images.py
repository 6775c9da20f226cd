"""SmolVLM reads a word through a server. tests/full/seeing has the ways in that each load it again."""

import base64
import io
import json
from contextlib import ExitStack

import anthropic
import openai
import pytest
from PIL import Image

from openllm.server.http.dialects.ollama.messages import Message, translate_messages
from openllm.server.images import SentImage
from openllm.server.limits import MAX_BODY_BYTES
from openllm.text.images.picture import DEFAULT_CAPS
from openllm.text.templates.content import pieces_in
from openllm_client import AsyncHTTPClient, HTTPClient
from tests.support.clients import open_client
from tests.support.pictures import shade
from tests.support.program import openllm
from tests.support.server import PATIENCE
from tests.support.sight import (
    CHAT,
    DATA,
    QUESTION,
    SIGN,
    URL,
    asking,
    chat_body,
    check_our_client,
    encoded,
    heavy,
    says_it,
)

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


def test_images_beside_a_prompt_do_not_go_unseen(seer):
    chat = {"messages": [{"role": "user", "content": QUESTION}]}
    bodies = {
        **dict.fromkeys([CHAT, "/tokenize", "/v1/messages", "/api/chat"], chat),
        **{route: {"prompt": QUESTION} for route in ("/v1/completions", "/v1/generate")},
        **{route: {"input": QUESTION} for route in ("/v1/responses", "/v1/embeddings", "/api/embed")},
    }
    for route, body in bodies.items():
        for field in ("images", "image_data"):
            assert f"{field} is not read here" in problem(seer.http.post(route, json=body | {field: [DATA]}))
    assert seer.http.post("/tokenize", json=chat | {"images": []}).is_success
    as_for_ollama = [{"role": "user", "content": QUESTION, "images": [DATA]}]
    for route, field in (("/v1/responses", "input"), ("/v1/messages", "messages")):
        assert "images is not read here" in problem(seer.http.post(route, json={field: as_for_ollama, "max_tokens": 1}))


def test_requests_that_recall_an_image_share_one_copy_of_it():
    image = SentImage(URL)
    assert image.open(DEFAULT_CAPS, "Image 1").data is image.open(DEFAULT_CAPS, "Image 2").data
    assert (image.size, image.num_bytes) == (len(URL), len(SIGN))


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
    photos, over = [encoded(heavy(12_000_000))] * 5, "A" * (MAX_BODY_BYTES + 1)
    assert seer.http.post("/tokenize", json=chat_body(*photos)).json()["count"] > 5 * 64
    for route, body in BODIES.items():  # This refusal shows that the body was read, and spares the model.
        assert "not valid base64" in problem(seer.http.post(route, json=body(over + "!")))
    assert "--max-image-bytes" in problem(seer.http.post(CHAT, json=chat_body(*photos[1:], photos[0] + over * 2)))
    assert "for images" in problem(seer.http.post(CHAT, content=b" " * (110 * 2**20)), 413)

    for filler in (over, [10**7] * 2**20 + [0]):
        assert f"{MAX_BODY_BYTES} bytes." in problem(seer.http.post(CHAT, json=chat_body(URL) | {"user": filler}), 413)
    problem(seer.http.post("/v1/completions", json={"prompt": over}), 413)
    problem(server.http.post(CHAT, json=chat_body(over)), 413)


@pytest.mark.parametrize("kind", [HTTPClient, AsyncHTTPClient])
def test_our_http_clients(seer, sign, kind):
    with ExitStack() as stack:
        check_our_client(open_client(stack, kind, seer.address), sign)


def test_query(seer, sign):
    assert says_it(openllm("query", QUESTION, "--image", sign, "--endpoint", seer.address).ok)
    assert says_it(openllm("query", QUESTION, "--image", "-", "--endpoint", seer.address, stdin=SIGN).ok)
