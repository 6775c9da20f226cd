"""Prompts with images for a model whose processor is transformers' own, which is given each one whole."""

import itertools
import threading
from typing import TYPE_CHECKING

from openllm.llm.images.prepared import HeldInputs, SeenPrompt
from openllm.llm.once import Once
from openllm.runners.seeing.limits import check_pixels
from openllm.text.image_spans import pictures_of
from openllm.text.templates import literal_text
from openllm.text.templates.chat_format import common_length
from openllm_core.backend import ModelFiles, PromptImage

if TYPE_CHECKING:
    from openllm.runners.seeing.processor import TransformersProcessor


class WholePrompts:
    """Neither torch nor transformers is imported before the processor is needed. Any thread may call it."""

    def __init__(self, files: ModelFiles, *, trust_remote_code: bool) -> None:
        self._files = files
        self._trust_remote_code = trust_remote_code
        self._processor: Once[TransformersProcessor] = Once()
        self._lock = threading.Lock()  # A call sets its padding on the tokenizer, which no other may be using.
        self._last: tuple[object, SeenPrompt] | None = None
        """A request may be counted and checked before it is sent."""
        self._held = HeldInputs()

    def processor(self) -> "TransformersProcessor":
        from openllm.runners.seeing.processor import TransformersProcessor

        return self._processor.get(lambda: TransformersProcessor(self._files, self._trust_remote_code))

    @property
    def placeholder(self) -> str:
        return self.processor().placeholder

    def tokenize(self, prompt: str, salt: bytes, max_tokens: int | None) -> list[int]:
        return list(self.process(prompt, salt, max_tokens).token_ids)

    def process(self, prompt: str, salt: bytes, max_tokens: int | None) -> SeenPrompt:
        pictures = pictures_of(prompt)
        check_pixels(sum(picture.num_pixels for picture in pictures))
        pieces = [prompt[start:end] for start, end in itertools.pairwise([0, *literal_text.cuts_of(prompt), None])]
        key = salt, pieces, [picture.digest for picture in pictures]
        with self._lock:
            if self._last and self._last[0] == key:
                return self._last[1]
            self._last = None
            self._held.check_room()
            token_ids, bare_ids, arrays = self.processor().process(pieces, [p.decode for p in pictures], max_tokens)
            inputs = self._held.hold(arrays)
            # The processor does not say where each image lies, so the first one's span covers all that it changed.
            start = common_length(token_ids, bare_ids)
            num_after = common_length(token_ids[start:][::-1], bare_ids[start:][::-1])
            end = len(token_ids) - num_after
            spans = [(start, bare_ids[start : len(bare_ids) - num_after])] + [(end, [])] * (len(pictures) - 1)
            images = [
                PromptImage(digest=p.digest, start=first, end=end, placeholder=bare, picture=p.decode, inputs=inputs)
                for p, (first, bare) in zip(pictures, spans, strict=True)
            ]
            self._last = key, SeenPrompt(token_ids, images)
            return self._last[1]
