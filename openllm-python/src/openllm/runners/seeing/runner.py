"""Sends the sequences with images to transformers, and leaves the others to the model's own runner."""

import functools
import weakref
from collections.abc import Generator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

import numpy as np
from numpy.typing import NDArray

from openllm.runners.seeing.limits import MAX_LOGIT_BYTES
from openllm.runners.split import run_apart
from openllm.runners.step import Chunk, PlacedImage, Runner
from openllm.weights.adapters import Adapter
from openllm_core.backend import ModelSpec, Request
from openllm_core.exceptions import UnsupportedError

if TYPE_CHECKING:
    from openllm.runners.seeing.models import Models, Running
    from openllm.runners.seeing.pieces import PausingThread


class _Prompt(NamedTuple):
    inputs: Mapping[str, Any]
    salt: bytes


class SeeingRunner:
    """As with the plain runner, the blocks of a sequence with images stay empty, and their count bounds its cache."""

    def __init__(self, text: Runner, spec: ModelSpec, adapters: Mapping[str, Adapter], model: Any) -> None:
        """`model` is the transformers model with its tower, if that is loaded. If not, torch is not imported yet."""
        self.text = text
        self.vocab_size = text.vocab_size
        self.context_length = text.context_length
        self.block_bytes = text.block_bytes
        self.cache_needs = text.cache_needs
        self.image_reader = TransformersReader(spec, adapters, model, text.vocab_size)

    def is_paged(self, adapter: str | None) -> bool:
        return self.text.is_paged(adapter)

    def allocate(self, num_blocks: int) -> None:
        self.text.allocate(num_blocks)

    def run(self, chunks: Sequence[Chunk]) -> NDArray[np.float32]:
        if not any(chunk.images for chunk in chunks):
            return self.text.run(chunks)
        return run_apart(
            chunks, lambda chunk: bool(chunk.images), self.image_reader.run, self.text.run, self.vocab_size
        )

    def release(self, sequence_id: int) -> None:
        self.image_reader.release(sequence_id)
        self.text.release(sequence_id)

    def close(self) -> None:
        self.image_reader.close()
        self.text.close()


class TransformersReader:
    """A prompt is read in one pass, since only the model knows which of its tokens attend both ways."""

    is_paged = False

    def __init__(self, spec: ModelSpec, adapters: Mapping[str, Adapter], model: Any, vocab_size: int) -> None:
        self._spec = spec
        self._adapters = adapters
        self._vocab_size = vocab_size
        self._running: dict[int, Running] = {}
        self._threads: weakref.WeakSet[PausingThread[Any]] = weakref.WeakSet()
        self._models = None if model is None else self._open(model)

    def place(self, request: Request) -> Sequence[PlacedImage]:
        if request.adapter is not None:
            _check_adapter(self._adapters[request.adapter])
        max_scored = MAX_LOGIT_BYTES // (4 * self._vocab_size)
        if request.config.prompt_logprobs is not None and len(request.token_ids) > max_scored:
            message = f"With images, this model gives prompt_logprobs for {max_scored} tokens at most: omit them."
            raise UnsupportedError(message, param="prompt_logprobs")
        whole = range(len(request.token_ids))
        return [PlacedImage(image, (), whole, _Prompt(image.inputs, request.cache_salt)) for image in request.images]

    def encode(self, image: PlacedImage, adapter: str | None) -> NoReturn:
        raise AssertionError("An image without slots is not encoded ahead of its chunk.")

    def read(self, chunk: Chunk) -> Generator[None, None, NDArray[np.float32]]:
        from openllm.runners.seeing.pieces import PausingThread

        self._models = self._models or self._open(None)
        thread = PausingThread(functools.partial(self._models.start, chunk, *chunk.images[0].coordinates))
        self._threads.add(thread)
        self._running[chunk.sequence_id], logits = yield from thread.pieces()
        return logits

    def run(self, chunks: Sequence[Chunk]) -> NDArray[np.float32]:
        return np.concatenate([self._running[chunk.sequence_id].run(chunk) for chunk in chunks])

    def release(self, sequence_id: int) -> None:
        if (running := self._running.pop(sequence_id, None)) and self._models:
            self._models.end(running)

    def close(self) -> None:
        for thread in list(self._threads):  # One that is still inside torch at the exit would crash the process.
            thread.abandon()
            thread.join()
        self._running.clear()
        self._models = None

    def _open(self, model: Any) -> "Models":
        from openllm.runners.seeing.models import Models

        return Models(self._spec, self._adapters, model)


def _check_adapter(adapter: Adapter) -> None:
    """Some kinds work in PEFT's own forward pass, and not in the model's layers."""
    if adapter.type == "xlora" or any(map(adapter.config.get, ("num_virtual_tokens", "alora_invocation_tokens"))):
        message = f"Adapter {adapter.name!r} is of a kind that takes no images: leave out the one or the other."
        raise UnsupportedError(message, param="adapter_name")
