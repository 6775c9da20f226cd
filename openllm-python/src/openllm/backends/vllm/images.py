"""A prompt's images on their way to vLLM, which prepares them and expands their placeholders itself."""

import hashlib
from collections.abc import Sequence
from typing import Any, NamedTuple

from openllm.runners.seeing.limits import check_pixels
from openllm_core.backend import Request
from openllm_core.exceptions import UnsupportedError


class Pictures(NamedTuple):
    """They are decoded already, so vLLM has nothing to fetch or to open."""

    bare_ids: list[int]
    """The prompt as the template wrote it."""
    images: list[Any]
    names: list[str]
    """By which vLLM caches what it makes of them. A hit tells what another request held, so they include the salt."""


def pictures_in(request: Request) -> Pictures:
    bare_ids = list(request.token_ids)
    for image in reversed(request.images):
        bare_ids[image.start : image.end] = image.placeholder
    salt = hashlib.sha256(request.cache_salt).digest()
    names = [hashlib.sha256(salt + image.digest).hexdigest() for image in request.images]
    images, num_pixels = [], 0
    for image in request.images:
        images.append(image.picture())
        check_pixels(num_pixels := num_pixels + images[-1].width * images[-1].height)
    return Pictures(bare_ids, images, names)


def find_runs(token_ids: Sequence[int], runs: Sequence[Sequence[int]]) -> list[int]:
    """Where each of the runs of tokens that vLLM has made of the images starts in our prompt."""
    starts, first, ours = [], 0, list(token_ids)
    for run in map(list, runs):
        places = (at for at in range(first, len(ours)) if ours[at] == run[0] and ours[at : at + len(run)] == run)
        if (start := next(places, None)) is None:
            raise _disagreement()
        starts.append(start)
        first = start + len(run)
    # An image token of ours that is left over would be read as text.
    if any(ours.count(token) != sum(run.count(token) for run in runs) for token in {run[0] for run in runs}):
        raise _disagreement()
    return starts


def _disagreement() -> UnsupportedError:
    message = "vLLM makes other tokens of these images than the checkpoint's processor does: use the pt backend."
    return UnsupportedError(message, param="messages")
