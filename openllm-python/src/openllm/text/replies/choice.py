"""One choice's token events, turned into text."""

import codecs

from openllm.text.replies.parser import Parser
from openllm.text.replies.stops import StopScanner
from openllm.text.tokenizers.tokenizer import Tokenizer
from openllm_core.backend import Event
from openllm_core.generation import GenerationConfig
from openllm_core.schemas import CompletionChunk

_Utf8Decoder = codecs.getincrementaldecoder("utf-8")


class Detokenizer:
    """Gives whole characters only: the bytes of one that is split over tokens wait for the rest."""

    def __init__(self, tokenizer: Tokenizer, *, hidden_ids: frozenset[int], begins_text: bool) -> None:
        """`begins_text` is false when the tokens continue a prompt, so that their first space is a real one."""
        self._token_bytes = tokenizer.token_bytes
        self._hidden_ids = hidden_ids
        self._drop_space = begins_text and tokenizer.drops_first_space
        self._decoder = _Utf8Decoder("replace")

    def feed(self, token_id: int) -> str:
        if token_id in self._hidden_ids:
            return ""
        piece = self._token_bytes(token_id)
        if self._drop_space and piece:
            self._drop_space = False
            piece = piece.removeprefix(b" ")
        return self._decoder.decode(piece)

    def flush(self) -> str:
        """U+FFFD if the last character was cut short."""
        return self._decoder.decode(b"", final=True)


class ChoiceText:
    def __init__(
        self,
        detokenizer: Detokenizer,
        config: GenerationConfig,
        turn_ends: tuple[str, ...] = (),
        parser: Parser | None = None,
    ) -> None:
        """`turn_ends` are stop strings of the chat format, which the caller never set and is not told of.

        With a `parser`, the caller's stop strings count only in the answer, and the choice ends with its calls.
        """
        self._parser = parser
        self._detokenizer = detokenizer
        self._stops = StopScanner(config.stop + turn_ends)
        self._own_stops = config.stop
        self._end_ids = {*config.stop_token_ids, *(() if config.ignore_eos else config.eos_token_id)}
        self._cumulative_logprob = 0.0

    def feed(self, event: Event) -> CompletionChunk:
        """The token that ends a choice is counted, but adds no text. Tokens that follow a stop string are dropped."""
        token_ids, finish_reason, stops = event.token_ids, event.finish_reason, self._stops
        has_end_token = finish_reason == "stop" and bool(token_ids) and token_ids[-1] in self._end_ids
        text = ""
        for position in range(len(token_ids) - has_end_token):
            text += self._scan(self._detokenizer.feed(token_ids[position]))
            if stops.hit or (self._parser and self._parser.is_over):
                token_ids, finish_reason = token_ids[: position + 1], "stop"
                break
        if finish_reason and not stops.hit:
            text += self._scan(self._detokenizer.flush()) + stops.flush()
        logprobs = event.logprobs and event.logprobs[: len(token_ids)]
        if logprobs:
            for token_id, row in zip(token_ids, logprobs, strict=True):
                self._cumulative_logprob += row[token_id]
        finish_reason = "stop" if stops.hit else finish_reason
        stop_reason = stops.hit if stops.hit in self._own_stops else None
        return CompletionChunk(
            event.index, text, token_ids, self._cumulative_logprob, logprobs, finish_reason, stop_reason
        )

    def _scan(self, text: str) -> str:
        passed, stops = "", self._stops
        while True:
            passed += (new := stops.feed(text))
            if self._parser:
                self._parser.feed(new + (stops.hit or ""))
            if not (self._parser and stops.hit in self._own_stops) or self._parser.ends_with_answer(stops.hit):
                return passed
            passed += stops.hit
            text = stops.pass_over()
