"""The attention function that we register with transformers: it writes and reads the paged KV cache."""

from collections.abc import Callable
from typing import Any, NamedTuple

import attrs
import torch
from transformers import AttentionInterface, AttentionMaskInterface

from openllm.runners.layout import Layout
from openllm.runners.paged.groups import groups_of, written_slots
from openllm.runners.step import BLOCK_SIZE
from openllm_core.exceptions import UnsupportedError

IMPLEMENTATION = "openllm"

_MAX_GATHERED_KEYS = {"cpu": 2048, "cuda": 65536}
"""Keys copied out of the cache for one call. On a CPU the copy should stay in the processor's own cache."""
_HARMLESS_TENSORS = frozenset({"position_ids", "cache_position", "logits_to_keep"})


class KVCache:
    """A [slot, head, width] tensor of keys and one of values for each attention call of a forward pass.

    Their shapes, types and devices are taken from the first pass, so they hold for any architecture and device map.
    """

    def __init__(self, num_blocks: int) -> None:
        self._num_blocks = num_blocks
        self._layers: list[list[torch.Tensor]] = []

    def layer(self, index: int, key: torch.Tensor, value: torch.Tensor) -> list[torch.Tensor]:
        if index == len(self._layers):
            self._layers.append([new.new_empty(self._num_blocks * BLOCK_SIZE, *new.shape[1:]) for new in (key, value)])
        return self._layers[index]

    def resized(self, num_blocks: int, dtype: torch.dtype | None) -> "KVCache":
        """An empty cache for the same layers."""
        cache, num_slots = KVCache(num_blocks), num_blocks * BLOCK_SIZE
        cache._layers = [
            [old.new_empty(num_slots, *old.shape[1:], dtype=dtype) for old in pair] for pair in self._layers
        ]
        return cache

    def block_bytes(self, dtype: torch.dtype | None) -> int:
        return BLOCK_SIZE * sum(
            half[0].numel() * (dtype or half.dtype).itemsize for pair in self._layers for half in pair
        )


@attrs.frozen(eq=False)
class MaskRule:
    """Stands in for a mask. It keeps the model's own rule (causal, sliding or chunked), to apply to true positions.

    It also carries the step to each layer: all models hand their mask down, but some drop other keywords.
    """

    step: "PagedStep"
    is_visible: Callable[..., torch.Tensor]
    window: int | None


class _Scoring(NamedTuple):
    scaling: float
    softcap: float | None
    sinks: torch.Tensor | None
    """A score for each head, which takes a share of the softmax and adds no value."""


class _Gather(NamedTuple):
    """A group's indices and additive mask, on a device."""

    rows: torch.Tensor
    key_slots: torch.Tensor
    mask: torch.Tensor
    """[tiles, 1, queries, keys]"""


class PagedStep:
    """One forward pass. A runner leaves it as `paged_step` on its own copy of the config, for `_mask` to find."""

    def __init__(self, layout: Layout, cache: KVCache) -> None:
        self._layout = layout
        self._cache = cache
        self._num_calls = 0
        self._plans: dict[tuple[MaskRule, torch.device], tuple[torch.Tensor, list[_Gather]]] = {}

    def attend(
        self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, rule: MaskRule, scoring: _Scoring
    ) -> torch.Tensor:
        """All tensors are [token, head, width]."""
        keys, values = self._cache.layer(self._num_calls, key, value)
        self._num_calls += 1
        if (rule, query.device) not in self._plans:
            self._plans[rule, query.device] = self._plan(rule, query.device, query.dtype)
        slots, gathers = self._plans[rule, query.device]
        if key.dtype != keys.dtype:  # A key that overflowed could score -inf, and so pass for a masked one.
            key = key.to(keys.dtype).nan_to_num_(torch.nan, torch.nan, torch.nan)
        keys.index_copy_(0, slots, key)
        values.index_copy_(0, slots, value.to(values.dtype))
        output = query.new_empty(*query.shape[:2], value.shape[-1])
        for rows, key_slots, mask in gathers:
            picked = (query.index_select(0, rows), keys.index_select(0, key_slots), values.index_select(0, key_slots))
            by_tile = (tensor.to(query.dtype).unflatten(0, (len(mask), -1)) for tensor in picked)
            attend_tiles = _attend_tiles if mask.shape[2] == 1 else _attend_causally
            output.index_copy_(0, rows, attend_tiles(mask, scoring, *by_tile))
        return output

    def _plan(self, rule: MaskRule, device: torch.device, dtype: torch.dtype) -> tuple[torch.Tensor, list[_Gather]]:
        gathers = []
        zero = torch.zeros((), dtype=torch.long, device=device)
        max_keys = _MAX_GATHERED_KEYS["cpu" if device.type == "cpu" else "cuda"]
        for group in groups_of(self._layout, rule.window, max_keys):
            rows, queries, keys, key_slots = (torch.from_numpy(indices).to(device) for indices in group)
            queries, keys = queries[:, None, :, None], keys[:, None, None, :]
            visible = (keys <= queries) & rule.is_visible(zero, zero, queries, keys)
            mask = torch.zeros_like(visible, dtype=dtype).masked_fill_(~visible, -torch.inf)
            gathers.append(_Gather(rows.flatten(), key_slots.flatten(), mask))
        return torch.from_numpy(written_slots(self._layout)).to(device), gathers


def _attend_causally(
    mask: torch.Tensor, scoring: _Scoring, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor
) -> torch.Tensor:
    """No mask hides a NaN. It would reach the tokens before its own, whose blocks other requests may share."""
    output = _attend_tiles(mask, scoring, query, key, value)
    if output.sum(dtype=torch.float32).isfinite():
        return output
    is_broken = ~torch.cat([key, value], -1).isfinite().flatten(2).all(-1)
    sees_broken = ((mask[:, 0] == 0) & is_broken[:, None]).any(-1)
    output = _attend_tiles(mask, scoring, query, key.nan_to_num(0, 0, 0), value.nan_to_num(0, 0, 0))
    return output.masked_fill(sees_broken.view(-1, 1, 1), torch.nan)


def _attend_tiles(
    mask: torch.Tensor, scoring: _Scoring, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor
) -> torch.Tensor:
    """[tile, token, head, width] in; [tile * token, head, width] out."""
    num_tiles, num_queries, num_heads, _ = query.shape
    num_kv_heads = key.shape[2]
    # The heads that share a KV head become more queries of it, so that its keys are read once and never repeated.
    query = query.transpose(1, 2).reshape(num_tiles, num_kv_heads, -1, query.shape[-1])
    key, value = key.transpose(1, 2), value.transpose(1, 2)
    if num_queries > 1 and num_heads > num_kv_heads:
        mask = mask.repeat(1, 1, num_heads // num_kv_heads, 1)
    if scoring.softcap is None and scoring.sinks is None:
        output = torch.nn.functional.scaled_dot_product_attention(query, key, value, mask, scale=scoring.scaling)
    else:
        output = _weights(query @ key.mT, mask, scoring, num_queries).to(value.dtype) @ value
    return output.reshape(num_tiles, num_heads, num_queries, -1).transpose(1, 2).flatten(0, 1)


def _weights(products: torch.Tensor, mask: torch.Tensor, scoring: _Scoring, num_queries: int) -> torch.Tensor:
    scores = products.float() * scoring.scaling
    if scoring.softcap is not None:
        scores = torch.tanh(scores / scoring.softcap) * scoring.softcap
    scores += mask
    if scoring.sinks is None:
        return scores.softmax(-1)
    sinks = scoring.sinks.float().repeat_interleave(num_queries).view(1, scores.shape[1], -1, 1)
    return (scores - torch.logaddexp(scores.logsumexp(-1, keepdim=True), sinks)).exp()


def _attention(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: object,
    *,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: torch.Tensor | None = None,
    **others: Any,
) -> tuple[torch.Tensor, None]:
    if not isinstance(attention_mask, MaskRule):
        raise UnsupportedError("its attention layers do not take their mask from transformers")
    if unknown := [name for name, given in others.items() if torch.is_tensor(given) and name not in _HARMLESS_TENSORS]:
        raise UnsupportedError(f"its attention takes {unknown[0]}")
    scoring = _Scoring(query.shape[-1] ** -0.5 if scaling is None else scaling, softcap, s_aux)
    query, key, value = (tensor[0].transpose(0, 1) for tensor in (query, key, value))
    return attention_mask.step.attend(query, key, value, attention_mask, scoring)[None], None


def _mask(
    *,
    config: Any,
    mask_function: Callable[..., torch.Tensor],
    local_size: int | None = None,
    use_vmap: bool = False,
    **_: Any,
) -> MaskRule:
    if use_vmap:
        raise UnsupportedError("its attention mask depends on more than positions")
    return MaskRule(config.paged_step, mask_function, local_size)


AttentionInterface.register(IMPLEMENTATION, _attention)
AttentionMaskInterface.register(IMPLEMENTATION, _mask)
