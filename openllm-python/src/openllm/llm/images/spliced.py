"""Prompts with images for a model of our towers: each image is prepared alone, and its text put into the prompt."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from openllm.llm.images.kept import KeptImage, KeptImages
from openllm.llm.images.prepared import HeldInputs, SeenPrompt
from openllm.text.image_spans import expanded, find_spans, pictures_of
from openllm.text.images.picture import Picture
from openllm.text.templates import literal_text
from openllm.text.templates.prompt import ChatPrompt
from openllm.text.tokenizers.tokenizer import Tokenizer
from openllm_core.backend import PromptImage
from openllm_core.exceptions import ContextLengthError

if TYPE_CHECKING:
    from openllm.models.vision.processor import ImageProcessor

_NUM_TOKENS_AT_EDGES = 2
"""The most that an image's text saves by merging with what is on its two sides."""


class SplicedPrompts:
    """Any thread may call it. Once a prompt is over `max_tokens`, it is refused with its other images undecoded."""

    def __init__(self, processor: "ImageProcessor", tokenizer: Tokenizer) -> None:
        self.placeholder = processor.placeholder
        self._held = HeldInputs()
        self._images = KeptImages(processor, self._held)
        self._tokenizer = tokenizer

    def process(self, prompt: str, salt: bytes, max_tokens: int | None) -> SeenPrompt:
        self._held.check_room()
        prepared: dict[Picture, KeptImage] = {}

        def text_of(picture: Picture) -> str:
            prepared[picture] = self._images.get(picture, salt)
            return prepared[picture].text

        texts = self._texts(prompt, text_of, max_tokens)
        token_ids = self._encode(whole := expanded(prompt, self.placeholder, texts))
        spans = find_spans(self._tokenizer, token_ids, self.placeholder, texts)
        images = [
            PromptImage(digest=each.digest, picture=each.decode, inputs=prepared[each].inputs, **span._asdict())
            for each, span in zip(pictures_of(prompt), spans, strict=True)
        ]
        return SeenPrompt(token_ids, images, whole)

    def tokenize(self, prompt: str, salt: bytes, max_tokens: int | None) -> list[int]:
        texts = self._texts(prompt, lambda picture: self._images.text_of(picture, salt), max_tokens)
        return self._encode(expanded(prompt, self.placeholder, texts))

    def _texts(self, prompt: str, text_of: Callable[[Picture], str], max_tokens: int | None) -> Sequence[str]:
        """Made from the last one back, since those are the ones that a shortened conversation keeps."""
        pictures = pictures_of(prompt)
        num_tokens = self._count(prompt) - len(pictures) * (self._count(self.placeholder) + _NUM_TOKENS_AT_EDGES)
        texts: list[str] = []
        for picture in reversed(pictures):
            if max_tokens is not None and num_tokens > max_tokens:
                raise ContextLengthError(
                    f"The model's maximum context length is {max_tokens} tokens, but the text and {len(texts)} of the "
                    f"{len(pictures)} images already take more. Send fewer images or less text.",
                    param=picture.param,
                )
            texts.append(text_of(picture))
            num_tokens += self._count(texts[-1])
        return texts[::-1]

    def _encode(self, whole: ChatPrompt) -> list[int]:
        return literal_text.encode(self._tokenizer, whole, add_special_tokens=not whole.has_special_tokens)

    def _count(self, text: str) -> int:
        return len(self._tokenizer.encode(text, add_special_tokens=False))
