"""Stands in for the text's runner where a model answers only about an image."""

from collections.abc import Sequence
from typing import NoReturn

from transformers import PreTrainedModel

from openllm.runners.plain.runner import estimated_block_bytes
from openllm.runners.pytorch.limits import context_length
from openllm.runners.step import CacheNeeds, Chunk
from openllm_core.engine_config import EngineConfig


class NoTextRunner:
    cache_needs = CacheNeeds()
    image_reader = None

    def __init__(self, model: PreTrainedModel, config: EngineConfig) -> None:
        self.vocab_size: int = model.config.get_text_config(decoder=True).vocab_size
        self.context_length = context_length(model.config, config.max_model_len)
        self.block_bytes = estimated_block_bytes(model)

    def is_paged(self, adapter: str | None) -> bool:
        return False

    def allocate(self, num_blocks: int) -> None:
        """Each sequence's cache grows by itself."""

    def run(self, chunks: Sequence[Chunk]) -> NoReturn:
        raise AssertionError("The backend refuses a request without an image.")

    def release(self, sequence_id: int) -> None:
        """It has no sequences."""

    def close(self) -> None:
        """It holds nothing."""
