"""Prepares single images with our own processor, and keeps the last few for the next question about them."""

import functools
import os
import threading
import weakref
from collections import OrderedDict
from typing import TYPE_CHECKING, NamedTuple

from openllm.llm.images.prepared import HeldInputs, Inputs
from openllm.text.images.picture import Picture
from openllm_core.exceptions import OpenLLMException

if TYPE_CHECKING:
    from openllm.models.vision.processor import ImageProcessor

MAX_KEPT_BYTES = 128 * 2**20

_LARGE_PIXELS = 2**24
_MAX_SMALL_AT_ONCE = 4


class KeptImage(NamedTuple):
    text: str
    inputs: Inputs


class KeptImages:
    """Any thread may call it. A hit shows in the time, so only requests with one salt share an entry."""

    def __init__(self, processor: "ImageProcessor", held: HeldInputs) -> None:
        self._processor = processor
        self._held = held
        self._lock = threading.Lock()
        self._kept: OrderedDict[tuple[bytes, bytes], KeptImage] = OrderedDict()
        self._texts: weakref.WeakKeyDictionary[Picture, str] = weakref.WeakKeyDictionary()

    def get(self, picture: Picture, salt: bytes) -> KeptImage:
        if image := self._recall(key := (salt, picture.digest)):
            return image
        with _decoders(picture.num_pixels > _LARGE_PIXELS, os.getpid()):
            return self._recall(key) or self._keep(key, self._prepare(picture))

    def text_of(self, picture: Picture, salt: bytes) -> str:
        """Shortening a conversation counts its tokens many times, and may go through more images than are kept."""
        if (text := self._texts.get(picture)) is None:
            text = self._texts[picture] = self.get(picture, salt).text
        return text

    def _prepare(self, picture: Picture) -> KeptImage:
        image = picture.decode()
        try:
            text, arrays = self._processor.prepare(image)
        except OpenLLMException as error:
            error.args = (f"{picture.name}: {error}",)
            raise
        except ValueError as error:  # As transformers refuses an image that is far wider than high.
            picture.refuse(f"cannot be prepared for this model: {str(error).rstrip('.')}")
        return KeptImage(text, self._held.hold(arrays))

    def _recall(self, key: tuple[bytes, bytes]) -> KeptImage | None:
        with self._lock:
            if key in self._kept:
                self._kept.move_to_end(key)
            return self._kept.get(key)

    def _keep(self, key: tuple[bytes, bytes], image: KeptImage) -> KeptImage:
        with self._lock:
            self._kept[key] = image
            num_bytes = sum(each.inputs.num_bytes for each in self._kept.values())
            while num_bytes > MAX_KEPT_BYTES and len(self._kept) > 1:
                num_bytes -= self._kept.popitem(last=False)[1].inputs.num_bytes
        return image


@functools.cache
def _decoders(are_large: bool, process_id: int) -> threading.Semaphore:
    """For all the models of a process. A decoded pixel takes 4 bytes, and turning or flattening it a copy or two."""
    return threading.Semaphore(1 if are_large else _MAX_SMALL_AT_ONCE)
