"""Run an unmodified transformers decoder on a packed batch, over a paged KV cache."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from transformers import PreTrainedModel

from openllm.runners.layout import Layout
from openllm.runners.paged.attention import IMPLEMENTATION, KVCache, PagedStep
from openllm.runners.plain.runner import load_plain
from openllm.runners.pytorch.clone import clone_sharing_weights
from openllm.runners.pytorch.limits import context_length, rope_switch
from openllm.runners.pytorch.lora import PackedLoras, can_pack
from openllm.runners.pytorch.model import needs_images, one_line
from openllm.runners.pytorch.probe import PROBE_LENGTH, agree, is_coarse, probe_tokens
from openllm.runners.split import SplitRunner
from openllm.runners.step import CacheNeeds, Chunk, Runner
from openllm.weights.adapters import Adapter
from openllm_core.backend import ModelSpec
from openllm_core.engine_config import EngineConfig
from openllm_core.exceptions import ModelLoadError, UnsupportedError

_LAYER_TYPES = frozenset({"full_attention", "sliding_attention", "chunked_attention"})
_KV_DTYPES = {"auto": None, "float16": torch.float16, "float32": torch.float32}


def load_paged(model: PreTrainedModel, spec: ModelSpec, adapters: Mapping[str, Adapter]) -> Runner:
    """Raises UnsupportedError with the reason if the model cannot be paged. `model` itself is never altered."""
    check_pageable(model, spec.engine)
    packed = {name: adapter for name, adapter in adapters.items() if can_pack(model, adapter)}
    others = {name: adapter for name, adapter in adapters.items() if name not in packed}
    paged = PagedRunner(model, spec.engine, packed)
    return SplitRunner(paged, load_plain(model, spec, others), frozenset(others)) if others else paged


def check_pageable(model: PreTrainedModel, engine: EngineConfig) -> None:
    """Refuse what is known not to fit, and above all what a short trial would not show. It needs no weights."""
    config, length = model.config, context_length(model.config, engine.max_model_len)
    text, switch = config.get_text_config(), rope_switch(config)
    if needs_images(model):
        raise UnsupportedError("it answers only about images")
    if config.is_encoder_decoder:
        raise UnsupportedError("it is an encoder-decoder")
    if others := set(getattr(text, "layer_types", None) or ()) - _LAYER_TYPES:
        raise UnsupportedError(f"it has {min(others)} layers")
    if switch is not None and length > switch:
        raise UnsupportedError(f"its RoPE changes past {switch} tokens, which --max-model-len {switch} would avoid")
    if getattr(text, "attn_temperature_tuning", False) and length >= (scale := text.floor_scale):
        raise UnsupportedError(f"its attention temperature changes at {scale} tokens, which --max-model-len can avoid")
    if not {"position_ids", "logits_to_keep"} <= inspect.signature(model.forward).parameters.keys():
        raise UnsupportedError("its forward pass takes no position_ids or no logits_to_keep")


class PagedRunner:
    cache_needs = CacheNeeds()
    image_reader = None

    def __init__(self, model: PreTrainedModel, config: EngineConfig, adapters: Mapping[str, Adapter]) -> None:
        self.context_length = context_length(model.config, config.max_model_len)
        self._kv_dtype = _KV_DTYPES[config.kv_cache_dtype]
        self._model: Any = clone_sharing_weights(model)
        self._text_config: Any = self._model.config.get_text_config()
        self._device = model.device
        self._loras = PackedLoras(self._model, adapters)
        self._cache = KVCache(num_blocks=2)
        self.vocab_size = self._prove(model, coarse=is_coarse(model, config))
        self.block_bytes = self._cache.block_bytes(self._kv_dtype)

    def is_paged(self, adapter: str | None) -> bool:
        return True

    def allocate(self, num_blocks: int) -> None:
        try:
            self._cache = self._cache.resized(num_blocks, self._kv_dtype)
        except RuntimeError as error:
            size = num_blocks * self.block_bytes / 2**30
            raise ModelLoadError(f"A KV cache of {size:.1f} GiB does not fit. Lower --kv-cache-size.") from error

    def run(self, chunks: Sequence[Chunk]) -> NDArray[np.float32]:
        return self._forward(chunks).float().cpu().numpy()

    def release(self, sequence_id: int) -> None:
        """A sequence has nothing here but its blocks."""

    def close(self) -> None:
        self._cache = KVCache(num_blocks=0)
        self._model = self._text_config = None

    @torch.inference_mode()
    def _forward(self, chunks: Sequence[Chunk]) -> torch.Tensor:
        layout = Layout(chunks)
        self._loras.rows = layout.adapter_rows
        self._text_config.paged_step = PagedStep(layout, self._cache)
        token_ids = torch.tensor([layout.token_ids], device=self._device)
        logits: torch.Tensor = self._model(
            input_ids=token_ids,
            position_ids=torch.tensor([layout.positions], device=self._device),
            # Without a mask transformers would notice the packing, and make its rules speak of rows, not positions.
            attention_mask=torch.ones_like(token_ids),
            # On the host, as it indexes a tensor on whichever GPU is last. Not every kind of head takes zero rows.
            logits_to_keep=torch.tensor(layout.logit_rows or [0]),
            use_cache=False,
        ).logits
        return logits[0, : len(layout.logit_rows)]

    @torch.inference_mode()
    def _prove(self, original: PreTrainedModel, *, coarse: bool) -> int:
        """Compare two sequences, packed and in chunks, with their solo logits. Return the vocabulary's size.

        No flag of a model tells whether attention is all that carries its state, or whether it obeys `position_ids`.
        """
        first, second = probe_tokens(original, PROBE_LENGTH), probe_tokens(original, 6, seed=1)
        try:
            self._model.set_attn_implementation(IMPLEMENTATION)
            self._forward([Chunk(0, first[:6], 0, [1], 0, 9), Chunk(1, second[:5], 0, [0], 0, 6)])
            packed = self._forward([Chunk(1, second[5:], 5, [0], 1, 6), Chunk(0, first[6:9], 6, [1], 3, 9)])
        except UnsupportedError:
            raise
        except Exception as error:
            raise UnsupportedError(f"it fails on a packed batch ({one_line(error)})") from error
        solo = [
            original(torch.tensor([tokens], device=self._device), use_cache=False).logits[0]
            for tokens in (second, first)
        ]
        expected = torch.cat([solo[0][5:], solo[1][6:9]])
        if expected.isnan().any():
            raise ModelLoadError(f"{type(original).__name__} loads but does not run: its logits are NaN")
        if not self._cache.block_bytes(None) or not agree(packed, expected, coarse=coarse):
            raise UnsupportedError("its logits in a packed batch differ from those of a request alone")
        return packed.shape[-1]
