"""Prepares images for one model within bounded memory, and keeps the last few for the next question about them."""

import functools
import os
import threading
import weakref
from collections import OrderedDict
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, NamedTuple

from openllm.text.images.picture import Picture
from openllm_core.backend import PromptImage
from openllm_core.exceptions import OpenLLMException, OverloadedError

if TYPE_CHECKING:
    from openllm.models.vision.processor import ImageProcessor

MAX_KEPT_BYTES = 128 * 2**20
MAX_HELD_BYTES = 2 * 2**30
"""Of all requests that wait or run. A file of a hundred bytes may be scaled up to megabytes."""

_LARGE_PIXELS = 2**24
_MAX_SMALL_AT_ONCE = 4
_LEAST_BYTES = 2**16
"""What an entry counts for at least, which bounds their number."""


class Inputs(dict[str, Any]):
    """Unlike a plain dict, it can be watched for when the last request lets go of it."""

    @functools.cached_property
    def num_bytes(self) -> int:
        return max(_LEAST_BYTES, sum(getattr(array, "nbytes", 0) for array in self.values()))


class Prepared(NamedTuple):
    text: str
    inputs: Inputs


class SeenPrompt(NamedTuple):
    token_ids: list[int]
    images: list[PromptImage]
    text: str = ""
    """What the tokens spell, if that is known."""


class PreparedImages:
    """Any thread may call it. A hit shows in the time, so only requests with one salt share an entry."""

    def __init__(self, processor: "ImageProcessor") -> None:
        self._processor = processor
        self._lock = threading.Lock()
        self._kept: OrderedDict[tuple[bytes, bytes], Prepared] = OrderedDict()
        self._held: weakref.WeakValueDictionary[int, Inputs] = weakref.WeakValueDictionary()
        self._texts: weakref.WeakKeyDictionary[Picture, str] = weakref.WeakKeyDictionary()

    def get(self, picture: Picture, salt: bytes) -> Prepared:
        if prepared := self._recall(key := (salt, picture.digest)):
            return prepared
        with _decoders(picture.num_pixels > _LARGE_PIXELS, os.getpid()):
            return self._recall(key) or self._keep(key, self._prepare(picture))

    def text_of(self, picture: Picture, salt: bytes) -> str:
        """Shortening a conversation counts its tokens many times, and may go through more images than are kept."""
        if (text := self._texts.get(picture)) is None:
            text = self._texts[picture] = self.get(picture, salt).text
        return text

    def check_room(self) -> None:
        with self._lock:
            check_held(self._held.values())

    def _prepare(self, picture: Picture) -> Prepared:
        image = picture.decode()
        try:
            text, inputs = self._processor.prepare(image)
        except OpenLLMException as error:
            error.args = (f"{picture.name}: {error}",)
            raise
        except ValueError as error:  # As transformers refuses an image that is far wider than high.
            picture.refuse(f"cannot be prepared for this model: {str(error).rstrip('.')}")
        return Prepared(text, Inputs(inputs))

    def _recall(self, key: tuple[bytes, bytes]) -> Prepared | None:
        with self._lock:
            if key in self._kept:
                self._kept.move_to_end(key)
            return self._kept.get(key)

    def _keep(self, key: tuple[bytes, bytes], prepared: Prepared) -> Prepared:
        with self._lock:
            self._kept[key], self._held[id(prepared.inputs)] = prepared, prepared.inputs
            num_bytes = sum(each.inputs.num_bytes for each in self._kept.values())
            while num_bytes > MAX_KEPT_BYTES and len(self._kept) > 1:
                num_bytes -= self._kept.popitem(last=False)[1].inputs.num_bytes
        return prepared


def check_held(held: Iterable[Inputs]) -> None:
    if sum(inputs.num_bytes for inputs in held) > MAX_HELD_BYTES:
        raise OverloadedError("Too many images are waiting. Try again later.")


@functools.cache
def _decoders(are_large: bool, process_id: int) -> threading.Semaphore:
    """For all the models of a process. A decoded pixel takes 4 bytes, and turning or flattening it a copy or two."""
    return threading.Semaphore(1 if are_large else _MAX_SMALL_AT_ONCE)
