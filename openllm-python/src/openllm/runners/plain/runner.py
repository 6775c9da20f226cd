"""Run any transformers model, one sequence at a time, each with the model's own kind of cache."""

from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray
from transformers import PreTrainedConfig, PreTrainedModel

from openllm.runners.plain.model import PlainModel, SequenceState
from openllm.runners.pytorch.hub_kernels import hub_kernels_allowed
from openllm.runners.pytorch.limits import context_length
from openllm.runners.pytorch.model import one_line
from openllm.runners.pytorch.probe import is_coarse
from openllm.runners.step import BLOCK_SIZE, CacheNeeds, Chunk, Runner
from openllm.weights.adapters import Adapter
from openllm_core.backend import ModelSpec
from openllm_core.exceptions import ModelLoadError, UnsupportedError
from openllm_core.imports import import_optional


def load_plain(model: PreTrainedModel, spec: ModelSpec, adapters: Mapping[str, Adapter]) -> Runner:
    """`model` itself is never altered: each adapter gets a module tree of its own over the same weights."""
    if spec.engine.kv_cache_dtype not in ("auto", str(model.dtype).removeprefix("torch.")):
        message = "The plain runner keeps its cache in the model's dtype. Omit --kv-cache-dtype, or set --dtype."
        raise UnsupportedError(message, param="kv_cache_dtype")
    coarse = is_coarse(model, spec.engine)
    try:
        models: dict[str | None, PlainModel] = {None: PlainModel(model, coarse=coarse)}
    except Exception as error:
        raise ModelLoadError(f"{type(model).__name__} loads but does not run: {one_line(error)}") from error
    for name, adapter in adapters.items():
        with hub_kernels_allowed(spec.trust_remote_code):  # PEFT imports bitsandbytes.
            import_optional("peft")
            from openllm.runners.plain.peft_adapters import load_adapted

            models[name] = load_adapted(model, adapter, coarse=coarse)
    num_reserved = max(each.num_reserved_positions for each in models.values())
    return PlainRunner(
        models, context_length(model.config, spec.engine.max_model_len, num_reserved), estimated_block_bytes(model)
    )


def estimated_block_bytes(model: PreTrainedModel) -> int:
    """An estimate. Nothing is stored in blocks here, but the scheduler's count of them still bounds the caches."""
    config = model.config.get_text_config()
    num_layers = getattr(config, "num_hidden_layers", None) or getattr(config, "num_layers", 1)
    layers = config.per_layer_config if getattr(config, "is_heterogeneous", False) else [config] * num_layers
    return int(2 * sum(map(_kv_width, layers)) * model.dtype.itemsize * BLOCK_SIZE)


def _kv_width(layer: PreTrainedConfig) -> int:
    num_heads = getattr(layer, "num_attention_heads", None) or 1
    num_kv_heads = getattr(layer, "num_key_value_heads", None) or num_heads
    return int(getattr(layer, "hidden_size", 1024) * num_kv_heads // num_heads)


class PlainRunner:
    cache_needs = CacheNeeds()
    image_reader = None

    def __init__(self, models: dict[str | None, PlainModel], context_length: int, block_bytes: int) -> None:
        self.vocab_size = models[None].vocab_size
        self.context_length = context_length
        self.block_bytes = block_bytes
        self._models = models
        self._states: dict[int, SequenceState] = {}

    def is_paged(self, adapter: str | None) -> bool:
        return False

    def allocate(self, num_blocks: int) -> None:
        """Each sequence's cache grows by itself."""

    def run(self, chunks: Sequence[Chunk]) -> NDArray[np.float32]:
        logits = np.empty((sum(chunk.num_logits for chunk in chunks), self.vocab_size), np.float32)
        row = 0
        for chunk in chunks:
            state = self._states.setdefault(chunk.sequence_id, SequenceState())
            if (rows := self._models[chunk.adapter].run(state, chunk)) is not None:
                logits[row : row + chunk.num_logits] = rows.float().cpu().numpy()
            row += chunk.num_logits
        return logits

    def release(self, sequence_id: int) -> None:
        self._states.pop(sequence_id, None)

    def close(self) -> None:
        self._states.clear()
        self._models.clear()
