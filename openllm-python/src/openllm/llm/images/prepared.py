"""What either kind of processor makes of a prompt's images, and the bounds on the threads and the memory for that."""

import functools
import threading
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, TypeVar

from openllm.lanes import in_lane
from openllm.text.images.picture import Picture
from openllm_core.backend import PromptImage
from openllm_core.exceptions import OverloadedError

T = TypeVar("T")

MAX_HELD_BYTES = 2 * 2**30
"""Of all of a model's requests that wait or run. A file of a hundred bytes may be scaled up to megabytes."""

_LEAST_BYTES = 2**16
"""What an image counts for at least, which bounds their number."""
_PIXELS_PER_CHARACTER = 256


class SeenPrompt(NamedTuple):
    token_ids: list[int]
    images: list[PromptImage]
    text: str = ""
    """What the tokens spell, if that is known."""


class Inputs(dict[str, Any]):
    """Unlike a plain dict, it can be watched for when the last request lets go of it."""

    @functools.cached_property
    def num_bytes(self) -> int:
        return max(_LEAST_BYTES, sum(getattr(array, "nbytes", 0) for array in self.values()))


class HeldInputs:
    """Those of one model that are still in memory. Any thread may call it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._held: weakref.WeakValueDictionary[int, Inputs] = weakref.WeakValueDictionary()

    def hold(self, arrays: Mapping[str, Any]) -> Inputs:
        inputs = Inputs(arrays)
        with self._lock:
            self._held[id(inputs)] = inputs
        return inputs

    def check_room(self) -> None:
        with self._lock:
            if sum(inputs.num_bytes for inputs in self._held.values()) > MAX_HELD_BYTES:
                raise OverloadedError("Too many images are waiting. Try again later.")


async def in_lane_for(pictures: Iterable[Picture], size: int, work: Callable[[], T]) -> T:
    """`in_lane` for work that may decode these, which no text waits behind."""
    num_pixels = sum(picture.num_pixels for picture in pictures)
    return await in_lane(size + num_pixels // _PIXELS_PER_CHARACTER, work, road="images" if num_pixels else "prompts")
