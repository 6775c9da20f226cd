"""What Ollama's and llama-server's routes for autocomplete share."""

from openllm.lanes import in_lane
from openllm.llm.llm import traits_of
from openllm.llm.request import Keywords
from openllm.llm.streams import GenerationStream
from openllm.server.exchange import Exchange
from openllm.text.infill import InfillFormat, Surroundings
from openllm.text.truncation import Gap, shorten_gap


async def open_gap(
    exchange: Exchange, prefix: str, around: Surroundings, adapter: str | None, options: Keywords, room: int | None
) -> tuple[GenerationStream, bool]:
    """With a `room`, the input is shortened to fit that many tokens. It also tells whether any was cut."""
    whole = (prefix, around)
    exchange.check_prompt(text := prefix + around.text)

    def shorten(room: int) -> Gap:
        infill = InfillFormat.require(traits_of(exchange.llm).tokenizer())
        return shorten_gap(*whole, lambda gap: len(infill.encode(*gap)) <= room)

    if room is not None:
        prefix, around = await in_lane(len(text), lambda: shorten(room))
    options = {**options, "suffix": around.suffix, "other_files": around.files}
    [stream] = await exchange.generate([prefix], adapter, options, is_limit_a_ceiling=True)
    return stream, (prefix, around) != whole
