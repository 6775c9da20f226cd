"""The decoder's side of images: which rows they fill, where their tokens lie, and what those see."""

import bisect
from collections.abc import Callable, Collection, Generator, Iterator
from typing import TypeAlias

import numpy as np

from openllm.models.vision.description import TILES, Floats, Indices
from openllm.runners.fused.tower import Tower
from openllm.runners.layout import Layout
from openllm.runners.step import Chunk, PlacedImage
from openllm_core.backend import PromptImage, Request
from openllm_core.exceptions import UnsupportedError, ValidationError

Pieces: TypeAlias = Generator[Floats | None, None, Floats]


class FusedImageReader:
    is_paged = True

    def __init__(self, tower: Tower, run_by_layers: Callable[[Chunk], Pieces], tower_adapters: Collection[str]) -> None:
        """`tower_adapters` are those that change the tower as well as the decoder."""
        self._tower, self._vision = tower, tower.vision
        self._run_by_layers = run_by_layers
        self._tower_adapters = tower_adapters

    def place(self, request: Request) -> list[PlacedImage]:
        if request.adapter in self._tower_adapters:
            raise UnsupportedError(
                f"The adapter {request.adapter!r} changes how images are encoded, which the fused runner cannot "
                "follow: merge it into the model, or use --runner plain.",
                param="messages",
            )
        return [self._place(image, request) for image in request.images]

    def encode(self, image: PlacedImage, adapter: str | None) -> Generator[None, None, Floats]:
        return self._tower.encode(image.source.inputs)

    def read(self, chunk: Chunk) -> Pieces:
        return self._run_by_layers(chunk)

    def _place(self, image: PromptImage, request: Request) -> PlacedImage:
        vision, (height, width) = self._vision, self._vision.token_grid(image.inputs)
        slots = [at for at in range(image.start, image.end) if request.token_ids[at] == vision.image_token_id]
        if len(slots) != (num_rows := len(image.inputs[TILES]) * height * width):
            raise ValidationError(
                f"An image fills {num_rows} tokens, and the prompt has {len(slots)} for it: the tokenizer and the "
                "image processor do not fit the model's config.json.",
                param="messages",
            )
        whole = range(slots[0], slots[-1] + 1) if vision.attends_both_ways else range(0)
        return PlacedImage(image, slots, whole, vision.positions(image.inputs))


def image_rows(layout: Layout) -> Iterator[tuple[Indices, Floats]]:
    """The rows of a step that each image fills, and what with."""
    for rows, chunk, image, own in _met(layout):
        yield rows, chunk.encoded[image.source.digest][own]


def runs_around(layout: Layout) -> Iterator[tuple[Indices, Indices, Indices]]:
    """For the same rows: how many slots adjoin each without a gap, before it and after it."""
    for rows, _, image, own in _met(layout):
        indices = np.arange(len(image.slots))
        gaps = np.array(image.slots) - indices  # It is the same throughout a run.
        firsts, ends = gaps.searchsorted(gaps), gaps.searchsorted(gaps, side="right")
        yield rows, (indices - firsts)[own], (ends - 1 - indices)[own]


def coordinates_of(chunk: Chunk, shift: int) -> Indices:
    """[token, axis], for the tokens `shift` places after a chunk's. An image takes fewer positions than tokens."""
    tokens = np.arange(chunk.start, chunk.start + len(chunk.token_ids)) + shift
    coordinates, num_saved = tokens[:, None].repeat(3, axis=1), 0
    for image in chunk.images:
        first, end = image.slots[0], image.slots[-1] + 1
        inside = (tokens >= first) & (tokens < end)
        coordinates[inside] = first - num_saved + image.coordinates[tokens[inside] - first]
        num_saved += end - first - (image.coordinates.max() + 1)
        coordinates[tokens >= end] = tokens[tokens >= end, None] - num_saved
    return coordinates


def _met(layout: Layout) -> Iterator[tuple[Indices, Chunk, PlacedImage, slice]]:
    """Each image with a slot in the step: the rows, and which of its slots they are."""
    for first, chunk in layout.placed:
        for image in chunk.images:
            own = slice(*(bisect.bisect_left(image.slots, chunk.start + at) for at in (0, len(chunk.token_ids))))
            if own.start < own.stop:
                yield np.array(image.slots[own]) + (first - chunk.start), chunk, image, own
