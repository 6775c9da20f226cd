"""The contract between the scheduler, which plans a step, and the runner, which computes it."""

import itertools
from collections.abc import Generator, Mapping, Sequence
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from openllm_core.backend import PromptImage, Request

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

BLOCK_SIZE = 16
"""Tokens in a KV block. Position `p` of a sequence lies in slot `p % BLOCK_SIZE` of `blocks[p // BLOCK_SIZE]`."""


class State(NamedTuple):
    """Where a sequence's recurrent state lies.

    The state is that at the start of a block. What the tokens since then add is kept beside it, token by token, and
    folded in once the next block begins. So a sequence can step back within its last block, and no further.
    """

    position: int
    blocks: Sequence[int]
    """They hold the state at `position`. There are none at 0."""
    next_blocks: Sequence[int]
    """A chunk that reaches a later block writes the state there to these: `blocks`, unless those are shared."""
    recent: Sequence[int]
    """They hold what the tokens from `position` on add."""

    def after(self, end: int) -> "State":
        """Where it lies once the positions below `end` are computed."""
        position = (end - 1) // BLOCK_SIZE * BLOCK_SIZE
        return self if position <= self.position else self._replace(position=position, blocks=self.next_blocks)


class PlacedImage(NamedTuple):
    """How a runner reads one image of a prompt."""

    source: PromptImage
    slots: Sequence[int]
    """The positions that take a row of the encoded image, in order. With none, it is not encoded ahead of its chunk."""
    whole: range = range(0)
    """Positions that must be computed together: no chunk or prefix hit ends inside them.

    They may reach beyond the image, up to the whole prompt, only if the reader is not paged.
    """
    coordinates: Any = None
    """For the runner alone: where its slots lie, if positions have several axes."""


class Chunk(NamedTuple):
    """A run of one sequence's tokens to compute. All its positions before `start` have been computed."""

    sequence_id: int
    token_ids: Sequence[int]
    start: int
    """Lower than where the last chunk ended, if guessed tokens were rejected or the sequence was preempted."""
    blocks: Sequence[int]
    num_logits: int
    """How many of the chunk's last positions need logits."""
    num_prompt_tokens: int
    """Where an encoder-decoder's input ends and its output begins."""
    adapter: str | None = None
    more_blocks: Sequence[Sequence[int]] = ()
    """The block tables after the first, each as long as it. A place that its window has left names no block."""
    is_long: bool = False
    """Whether the sequence is past the runner's `rope_switch`."""
    state: State | None = None
    previous_ids: Sequence[int] = ()
    """With a `state`, the tokens just before `start`: a block's worth, if there are as many."""
    images: Sequence[PlacedImage] = ()
    """All those of the sequence, in each of its chunks, since an image may move the positions of what follows it."""
    encoded: Mapping[bytes, Any] = MappingProxyType({})
    """By digest, what `ImageReader.encode` gave for each image that has a slot in this chunk."""


class CacheNeeds(NamedTuple):
    """What a runner keeps of a sequence."""

    windows: tuple[int | None, ...] = (None,)
    """For each of its block tables, how many of the latest positions are read. None if all are."""
    rope_switch: int | None = None
    """A sequence that grows longer than this has other keys from its first token on, and is computed again."""
    state_blocks: int = 0
    """How many its recurrent state fills."""
    recent_blocks: int = 0


def lone_chunk(needs: CacheNeeds, token_ids: Sequence[int], num_logits: int, first_block: int = 0) -> tuple[Chunk, int]:
    """A whole prompt in blocks of its own, and how many blocks it takes."""
    sizes = [-(-len(token_ids) // BLOCK_SIZE)] * len(needs.windows) + [needs.state_blocks, needs.recent_blocks]
    first, *others, own, recent = (
        range(*pair) for pair in itertools.pairwise(itertools.accumulate(sizes, initial=first_block))
    )
    is_long = needs.rope_switch is not None and len(token_ids) > needs.rope_switch
    state = State(0, (), own, recent) if own else None
    return Chunk(0, token_ids, 0, first, num_logits, len(token_ids), None, others, is_long, state), sum(sizes)


class ImageReader(Protocol):
    """The part of a runner that sees.

    Its generators yield after each piece of work, which should take a quarter of a second at most. The engine runs
    other steps between the pieces, and closes a generator that is no longer needed. At most two of `encode` and one
    of `read` are under way at a time. One that raises fails only the requests that wait for it.
    """

    @property
    def is_paged(self) -> bool:
        """As `Runner.is_paged`, for a sequence with images. If not, it shares no prefix and gets no guesses."""

    def place(self, request: Request) -> Sequence[PlacedImage]:
        """One for each of the request's images, or a refusal. Any thread may call this, and it must be quick."""

    def encode(self, image: PlacedImage, adapter: str | None) -> Generator[None, None, Any]:
        """Return what the image's slots need, such as an array or a tensor. It must have `nbytes`."""

    def read(self, chunk: Chunk) -> "Generator[NDArray[np.float32] | None, None, NDArray[np.float32]]":
        """Compute a chunk that holds the `whole` of some image. Such a chunk never goes to `Runner.run`.

        Return its rows of logits. If it wants many, the earlier ones may be yielded, so that they are never all held.
        """


class Runner(Protocol):
    """A model that computes steps. One thread at a time calls it."""

    @property
    def vocab_size(self) -> int: ...

    @property
    def context_length(self) -> int: ...

    @property
    def block_bytes(self) -> int:
        """The memory that one block's keys and values take, over all the layers of its table."""

    @property
    def cache_needs(self) -> CacheNeeds: ...

    @property
    def image_reader(self) -> ImageReader | None:
        """None if it takes no images."""

    def is_paged(self, adapter: str | None) -> bool:
        """Whether such a sequence's whole state lies in its blocks, so that it can share a prefix or step back."""

    def allocate(self, num_blocks: int) -> None:
        """Reserve the KV cache, once, before the first step. Host memory is touched only as blocks are written."""

    def run(self, chunks: Sequence[Chunk]) -> "NDArray[np.float32]":
        """Return the wanted rows of logits, in the chunks' order. The caller may change them, until the next step."""

    def release(self, sequence_id: int) -> None:
        """Forget a sequence that has ended or been preempted."""

    def close(self) -> None: ...
