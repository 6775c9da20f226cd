"""SmolVLM reads a word over gRPC, in the commands and through the adapters."""

import io
import json

import grpc
import pytest
from langchain_core.messages import HumanMessage
from llama_index.core.base.llms.types import ChatMessage, ImageBlock, TextBlock

import openllm as library
from openllm.integrations.langchain import ChatOpenLLM
from openllm.integrations.llama_index import OpenLLM
from openllm.server.limits import MAX_BODY_BYTES
from openllm_client import GrpcClient
from openllm_core.exceptions import UnsupportedError, ValidationError
from tests.support.grpc_server import GrpcServerProcess, pb, refusal
from tests.support.pictures import turn
from tests.support.program import on_terminal, openllm, until_exit
from tests.support.sight import (
    CHAT,
    DATA,
    GREEDY,
    QUESTION,
    SIGN,
    URL,
    chat_body,
    check_our_client,
    encoded,
    says_it,
)

FLAGS = ("--temperature", 0, "--max-new-tokens", 12)


def test_grpc(smolvlm, sign):
    with GrpcServerProcess(smolvlm, **GREEDY) as process, GrpcClient(process.address) as client:
        check_our_client(client, sign)
        message = pb.Message(role="user", parts=[{"image": SIGN}, {"text": QUESTION}])
        assert says_it(process.stub.Chat(pb.ChatRequest(conversation={"messages": [message]})).choices[0].text)
        message.content = "Both."
        conversation = pb.Conversation(messages=[message])
        assert "give one" in refusal(process.stub.RenderChat, conversation, grpc.StatusCode.INVALID_ARGUMENT)[0]
        with pytest.raises(ValidationError, match=f"limit of {MAX_BODY_BYTES} bytes"):
            client.chat([turn(SIGN, "a" * MAX_BODY_BYTES)])


def test_run(smolvlm, sign):
    assert says_it(openllm("run", smolvlm, QUESTION, "--image", sign, *FLAGS).ok)
    assert "no image file" in openllm("run", smolvlm, QUESTION, "--image", "missing.png").error


def test_a_chat_in_the_terminal(smolvlm, sign):
    with on_terminal("run", smolvlm, *FLAGS) as terminal:
        for lines in ([f"'{sign}' {QUESTION}"], ["/clear", f"/image {sign}", QUESTION]):
            for line in lines:
                terminal.expect_exact("\x1b[?2004h")  # The line editor is ready.
                terminal.send(f"{line}\r")
            terminal.expect_exact("first after")
            assert says_it(terminal.before)
        terminal.expect_exact("\x1b[?2004h")
        terminal.sendeof()
        assert until_exit(terminal)[0] == 0


def test_a_batch_of_requests(smolvlm, sign, tmp_path):
    urls = [encoded(SIGN + bytes(MAX_BODY_BYTES)), str(sign)]
    lines = [json.dumps({"custom_id": str(n), "url": CHAT, "body": chat_body(url)}) for n, url in enumerate(urls)]
    (tmp_path / "in.jsonl").write_text("\n".join(lines))
    openllm("batch", smolvlm, tmp_path / "in.jsonl", tmp_path / "out.jsonl", *FLAGS)
    seen, refused = (json.loads(line)["response"] for line in (tmp_path / "out.jsonl").read_text().splitlines())
    assert says_it(seen["body"]["choices"][0]["message"]["content"])
    assert "opens no path" in refused["body"]["error"]["message"]


@pytest.fixture(scope="module", params=["served", "in process"])
def place(request, seer, smolvlm):
    if request.param == "served":
        yield {"address": seer.address}
    else:
        with library.LLM(smolvlm, **GREEDY) as llm:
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
