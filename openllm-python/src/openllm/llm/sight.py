"""Whether a model takes images, and what those of a prompt become for its backend."""

import contextlib
import logging
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, NamedTuple, TypeVar

from openllm.lanes import in_lane
from openllm.llm.once import Once
from openllm.llm.prepared_images import Prepared, PreparedImages
from openllm.llm.whole_prompts import WholePrompts
from openllm.text.image_spans import expanded, find_spans, pictures_of
from openllm.text.images.picture import Picture
from openllm.text.templates.prompt import ChatPrompt
from openllm.text.tokenizers.tokenizer import Tokenizer
from openllm_core.backend import Backend, PromptImage
from openllm_core.exceptions import ContextLengthError, OpenLLMException, UnsupportedError

if TYPE_CHECKING:
    from openllm.models.vision.processor import ImageProcessor

logger = logging.getLogger("openllm")

T = TypeVar("T")

BLIND_BACKENDS = ("ggml", "ctranslate", "flax", "tf")
_PIXELS_PER_CHARACTER = 256
_NUM_TOKENS_AT_EDGES = 2
"""The most that an image's text saves by merging with what is on its two sides."""


class Shown(NamedTuple):
    """A prompt in which each image has its full text."""

    text: ChatPrompt
    pictures: Sequence[Picture]
    prepared: Sequence[Prepared]


class Sight:
    def __init__(
        self,
        model_id: str,
        backend_name: str,
        tokenizer: Tokenizer,
        find: "Callable[[], ImageProcessor | None]",
        find_whole: Callable[[], WholePrompts | None] = lambda: None,
    ) -> None:
        """`find` gives our own processor, and `find_whole` transformers'. Each gives None if the model has none."""
        self._model_id = model_id
        self._backend_name = backend_name
        self._has_capability = backend_name not in BLIND_BACKENDS
        self._tokenizer = tokenizer
        self._find = find
        self._found = Once[tuple[PreparedImages | None]]()
        self._find_whole = find_whole
        self._found_whole = Once[tuple[WholePrompts | None]]()
        self._needs_whole = False

    def attach(self, backend: Backend) -> None:
        """The processor's files are read with the weights, since a user's folder may be overwritten afterwards."""
        self._has_capability = "images" in backend.capabilities
        self._needs_whole = "whole_prompts" in backend.capabilities
        # For the fused runner that would import torch, which its text does not need.
        if self.is_able() and getattr(backend, "runner_name", None) != "fused" and (whole := self.whole()):
            try:
                whole.processor()
            except OpenLLMException as error:
                logger.warning("Requests cannot hold images. %s", error)

    def is_able(self) -> bool:
        with contextlib.suppress(OpenLLMException):  # The first image gets the reason.
            return self._has_capability and bool(self.whole() or self._images())
        return False

    def placeholder(self) -> str:
        """Raises why the model cannot see, if it cannot."""
        return (whole.processor() if (whole := self.whole()) else self._images().processor).placeholder

    def whole(self) -> WholePrompts | None:
        """What takes the place of `expand`, `show` and `locate`, if transformers' processor prepares the images."""
        if not self._needs_whole and self._own():
            return None
        [whole] = self._found_whole.get(lambda: (self._find_whole(),))
        if whole:
            self._check_capability()
        return whole

    def expand(self, prompt: str, salt: bytes, room: int | None = None) -> str:
        """The text to tokenize. `room` is for the tokens that its images add."""
        if not (pictures := pictures_of(prompt)):
            return prompt
        images = self._images()
        texts = self._while_they_fit(pictures, lambda picture: images.text_of(picture, salt), str, room)
        return expanded(prompt, self.placeholder(), texts)

    def show(self, prompt: str, salt: bytes, room: int) -> Shown:
        """Like `expand`, with what the backend needs."""
        images, pictures = self._images(), pictures_of(prompt)
        images.check_room()
        prepared = self._while_they_fit(pictures, lambda each: images.get(each, salt), lambda each: each.text, room)
        return Shown(expanded(prompt, self.placeholder(), [each.text for each in prepared]), pictures, prepared)

    def locate(self, shown: Shown, token_ids: list[int]) -> list[PromptImage]:
        spans = find_spans(self._tokenizer, token_ids, self.placeholder(), [each.text for each in shown.prepared])
        return [
            PromptImage(digest=picture.digest, picture=picture.decode, inputs=prepared.inputs, **span._asdict())
            for picture, prepared, span in zip(shown.pictures, shown.prepared, spans, strict=True)
        ]

    def _while_they_fit(
        self,
        pictures: Sequence[Picture],
        prepare: Callable[[Picture], T],
        text_of: Callable[[T], str],
        room: int | None,
    ) -> list[T]:
        """From the last one back, since those are the ones that a shortened conversation keeps."""
        prepared: list[T] = []
        num_added, num_replaced = 0, self._count(self.placeholder()) + _NUM_TOKENS_AT_EDGES
        for picture in reversed(pictures):
            if room is not None and num_added > room:
                raise ContextLengthError(
                    f"The text leaves {max(room, 0)} tokens of the model's maximum context length, which hold at most "
                    f"{max(len(prepared) - 1, 0)} of the {len(pictures)} images. Send fewer images or less text.",
                    param=picture.param,
                )
            prepared.append(prepare(picture))
            num_added += self._count(text_of(prepared[-1])) - num_replaced
        return prepared[::-1]

    def _count(self, text: str) -> int:
        return len(self._tokenizer.encode(text, add_special_tokens=False))

    def _own(self) -> PreparedImages | None:
        return self._found.get(lambda: (PreparedImages(found) if (found := self._find()) else None,))[0]

    def _images(self) -> PreparedImages:
        if (images := self._own()) is None:
            raise UnsupportedError(
                f"{self._model_id} takes only text. For images, use a model that sees, such as "
                "HuggingFaceTB/SmolVLM-256M-Instruct. One in a GGUF file needs its mmproj file.",
                param="messages",
            )
        self._check_capability()
        return images

    def _check_capability(self) -> None:
        if not self._has_capability:
            cure = "leave them out" if self._backend_name in ("pt", "vllm") else "use the pt or the vllm backend"
            message = f"The {self._backend_name} backend cannot give images to {self._model_id}: {cure}."
            raise UnsupportedError(message, param="messages")


async def in_lane_for(pictures: Iterable[Picture], size: int, work: Callable[[], T]) -> T:
    """`in_lane` for work that may decode these, which no text waits behind."""
    num_pixels = sum(picture.num_pixels for picture in pictures)
    return await in_lane(size + num_pixels // _PIXELS_PER_CHARACTER, work, road="images" if num_pixels else "prompts")
