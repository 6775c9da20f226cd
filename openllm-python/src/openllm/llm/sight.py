"""Whether a model takes images, and whose processor prepares them for its backend."""

import contextlib
import logging
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, TypeVar

from openllm.lanes import in_lane
from openllm.llm.once import Once
from openllm.llm.spliced_prompts import SplicedPrompts
from openllm.llm.whole_prompts import WholePrompts
from openllm.text.images.picture import Picture
from openllm.text.tokenizers.tokenizer import Tokenizer
from openllm_core.backend import Backend
from openllm_core.exceptions import OpenLLMException, UnsupportedError

if TYPE_CHECKING:
    from openllm.models.vision.processor import ImageProcessor

logger = logging.getLogger("openllm")

T = TypeVar("T")

BLIND_BACKENDS = ("ggml", "ctranslate", "flax", "tf")
_PIXELS_PER_CHARACTER = 256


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
        self._found = Once[tuple[SplicedPrompts | None]]()
        self._lack: str | None = None
        self._find_whole = find_whole
        self._found_whole = Once[tuple[WholePrompts | None]]()
        self._needs_whole = False

    def attach(self, backend: Backend) -> None:
        """The processor's files are read with the weights, since a user's folder may be overwritten afterwards."""
        self._has_capability = "images" in backend.capabilities
        self._needs_whole = "whole_prompts" in backend.capabilities
        # For the fused runner that could import torch, which its text does not need.
        if self.is_able() and getattr(backend, "runner_name", None) != "fused":
            try:
                self.placeholder()
            except OpenLLMException as error:
                logger.warning("Requests cannot hold images. %s", error)

    def is_able(self) -> bool:
        with contextlib.suppress(OpenLLMException):  # The first image gets the reason.
            return self._has_capability and bool(self.prompts())
        return False

    def placeholder(self) -> str:
        return self.prompts().placeholder

    def prompts(self) -> SplicedPrompts | WholePrompts:
        """What turns a prompt with images into tokens. It raises why the model cannot see, if it cannot."""
        if self._backend_name in BLIND_BACKENDS:
            cure = "Use the pt or the vllm backend, with a model that sees."
            raise UnsupportedError(f"The {self._backend_name} backend takes no images. {cure}", param="messages")
        own = self._spliced()
        prompts = None if self._lack else (None if self._needs_whole else own) or self._whole() or own
        if prompts is None:
            usual = (
                f"{self._model_id} takes only text. For images, use a model that sees, such as "
                "HuggingFaceTB/SmolVLM-256M-Instruct."
            )
            raise UnsupportedError(self._lack or usual, param="messages")
        if not self._has_capability:
            cure = "leave them out" if self._backend_name == "pt" else "use the pt backend"
            message = f"The {self._backend_name} backend cannot give images to {self._model_id}: {cure}."
            raise UnsupportedError(message, param="messages")
        return prompts

    def _spliced(self) -> SplicedPrompts | None:
        return self._found.get(lambda: (self._find_spliced(),))[0]

    def _find_spliced(self) -> SplicedPrompts | None:
        try:
            return SplicedPrompts(own, self._tokenizer) if (own := self._find()) else None
        except UnsupportedError as error:
            self._lack = str(error)
            return None

    def _whole(self) -> WholePrompts | None:
        return self._found_whole.get(lambda: (self._find_whole(),))[0]


async def in_lane_for(pictures: Iterable[Picture], size: int, work: Callable[[], T]) -> T:
    """`in_lane` for work that may decode these, which no text waits behind."""
    num_pixels = sum(picture.num_pixels for picture in pictures)
    return await in_lane(size + num_pixels // _PIXELS_PER_CHARACTER, work, road="images" if num_pixels else "prompts")
