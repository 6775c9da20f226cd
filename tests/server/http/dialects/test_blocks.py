import asyncio
import itertools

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

    async def __anext__(self):
        if not self._texts:
            raise StopAsyncIteration
        text = self._texts.pop(0)
        chunk = CompletionChunk(0, text, [0], finish_reason=None if self._texts else "stop")
        return GenerationOutput("", not self._texts, [chunk])


@settings(derandomize=True, deadline=None, database=None)
@given(st.sets(st.integers(1, len(REPLY) - 1), max_size=12))
def test_blocks_never_overlap_or_mix_however_the_reply_is_cut(cuts):
    texts = [REPLY[start:end] for start, end in itertools.pairwise([0, *sorted(cuts), len(REPLY)])]
    reader = BlockReader(ChatStream(Pieces(texts), lambda: ReplyParser(FORMAT), None, bytes))

    async def read():
        return [(change.block.index, change.step) async for change in reader.changes()]

    steps = [step for step, _ in itertools.groupby(asyncio.run(read()))]
    assert steps == list(itertools.product(range(len(reader.blocks)), ["open", "grow", "close"]))
    assert (reader.blocks[0].kind, reader.blocks[0].text) == ("reasoning", "Hmm, well.")
    assert "".join(block.text for block in reader.blocks if block.kind == "text") == "First."
    calls = [(block.name, block.text) for block in reader.blocks if block.kind == "call"]
    assert calls == [(name, '{"city": "Oslo"}') for name in ("weather", "clock", "weather")]
