import asyncio
import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from openllm.llm.streams import ChatStream
from openllm.server.http.dialects.blocks import BlockReader
from openllm.text.replies.formats import HERMES, THINK
from openllm.text.replies.parser import ReplyFormat, ReplyParser
from openllm_core.schemas import CompletionChunk, GenerationOutput, Usage

CALL = '<tool_call>{"name": "%s", "arguments": {"city": "Oslo"}}</tool_call>'
REPLY = f"<think>Hmm, well.</think>First.{CALL % 'weather'}{CALL % 'clock'}{CALL % 'weather'}"
FORMAT = ReplyFormat(THINK, [HERMES], {"weather": {}, "clock": {}})


class Pieces:
    """A generation that gives these texts."""

    def __init__(self, texts):
        self.usage = Usage()
        self._texts = texts
        self._token_ids = itertools.count()

    async def __anext__(self):
        if not self._texts:
            raise StopAsyncIteration
        text, token_id = self._texts.pop(0), next(self._token_ids)
        chunk = CompletionChunk(0, text, [token_id], 0, [{token_id: -1.0}], None if self._texts else "stop")
        return GenerationOutput("", not self._texts, [chunk])


def reader_of(texts):
    return BlockReader(ChatStream(Pieces([*texts]), lambda: ReplyParser(FORMAT), None, lambda id_: texts[id_].encode()))


@pytest.mark.parametrize(
    ("texts", "tokens"),
    [
        (["Hi", ".\n\n", "a<", "b", ":\n"], ["Hi", ".\n\n", "a<", "b", ":\n"]),
        (["<think>", "Hm", "</think>", "Hi", ":\n", CALL % "clock"], ["Hi", ":"]),
    ],
)
def test_a_token_has_one_logprob_though_its_text_comes_in_two_parts(texts, tokens):
    reader = reader_of(texts)
    asyncio.run(reader.read_all())
    [block] = [block for block in reader.blocks if block.kind == "text"]
    assert [bytes(token.utf8).decode() for token in block.logprobs] == tokens
    assert block.text == "".join(tokens)


@settings(derandomize=True, deadline=None, database=None)
@given(st.sets(st.integers(1, len(REPLY) - 1), max_size=12))
def test_blocks_never_overlap_or_mix_however_the_reply_is_cut(cuts):
    texts = [REPLY[start:end] for start, end in itertools.pairwise([0, *sorted(cuts), len(REPLY)])]
    reader = reader_of(texts)

    async def read():
        return [(change.block.index, change.step) async for change in reader.changes()]

    steps = [step for step, _ in itertools.groupby(asyncio.run(read()))]
    assert steps == list(itertools.product(range(len(reader.blocks)), ["open", "grow", "close"]))
    assert (reader.blocks[0].kind, reader.blocks[0].text) == ("reasoning", "Hmm, well.")
    assert "".join(block.text for block in reader.blocks if block.kind == "text") == "First."
    assert b"".join(bytes(token.utf8) for block in reader.blocks for token in block.logprobs) == b"First."
    calls = [(block.name, block.text) for block in reader.blocks if block.kind == "call"]
    assert calls == [(name, '{"city": "Oslo"}') for name in ("weather", "clock", "weather")]
