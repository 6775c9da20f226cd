"""A keras-hub backbone as compiled functions over a paged KV cache.

The model's own `call_with_cache` takes one position for a whole batch, and compiling it compiles every layer. Here a
layer is mapped over the rows, each at its own position. Its weights are arguments, so one program serves all like it.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from keras import ops
from numpy.typing import NDArray

from openllm.backends.keras.architectures import ARCHITECTURES, Config, head_dim
from openllm.backends.keras.batches import Batch
from openllm.backends.keras.framework import Framework, Function, Tensor


class Decoder:
    def __init__(self, framework: Framework, backbone: Any, config: Config) -> None:
        self._framework = framework
        self._backbone = backbone
        self._architecture = ARCHITECTURES[config["model_type"]]
        self._slot_shape = (2, config.get("num_key_value_heads") or backbone.num_heads, head_dim(config))
        self._dtype = backbone.token_embedding.compute_dtype
        self.slot_bytes: int = backbone.num_layers * math.prod(self._slot_shape) * np.dtype(self._dtype).itemsize
        self._caches: list[Any] = []
        self._norm = getattr(backbone, self._architecture.final_norm)
        embeddings = [backbone.token_embedding]
        if self._architecture.has_position_embedding:
            embeddings.append(backbone.position_embedding)
        self._outer_weights = [weight for layer in (*embeddings, self._norm) for weight in layer.weights]
        self._outer_values = _values(self._outer_weights)
        self._embed = framework.compiled(_taking(self._outer_weights, self._call_embeddings))
        self._head = framework.compiled(_taking(self._outer_weights, self._call_head))
        programs: dict[tuple[Any, ...], Function] = {}
        self._layers = []
        for index, layer in enumerate(backbone.transformer_layers):
            program = framework.compiled_update(functools.partial(self._step_layer, layer))
            self._layers.append((programs.setdefault(_kind(layer, index, config), program), _values(layer.weights)))

    def allocate(self, num_slots: int) -> None:
        shape = (num_slots, *self._slot_shape)
        self._caches = [self._framework.new_state(ops.zeros(shape, self._dtype)) for _ in self._layers]
        self._step = self._framework.chained(self._call_programs)  # Its traces hold these caches.

    def hidden_states(self, batch: Batch) -> NDArray[Any]:
        return np.asarray(self._step(*map(ops.convert_to_tensor, batch)))

    def logits(self, hidden: NDArray[Any]) -> NDArray[np.float32]:
        return np.asarray(self._head(self._outer_values, ops.convert_to_tensor(hidden)))

    def _call_programs(self, token_ids: Tensor, starts: Tensor, reads: Tensor, writes: Tensor) -> Tensor:
        hidden = self._embed(self._outer_values, token_ids, starts)
        for index, (program, values) in enumerate(self._layers):
            self._caches[index], hidden = program(self._caches[index], values, hidden, starts, reads, writes)
        return hidden

    def _call_embeddings(self, token_ids: Tensor, starts: Tensor) -> Tensor:
        backbone = self._backbone
        hidden = backbone.token_embedding(token_ids)
        if self._architecture.has_position_embedding:
            positions = starts[:, None] + ops.arange(token_ids.shape[1], dtype="int32")
            positions = ops.minimum(positions, backbone.max_sequence_length - 1)  # Padding may reach past the last.
            return hidden + backbone.position_embedding(hidden, positions=positions)
        if self._architecture.scales_embedding:
            return hidden * math.sqrt(backbone.hidden_dim)
        return hidden

    def _call_head(self, hidden: Tensor) -> Tensor:
        return ops.cast(self._backbone.token_embedding(self._norm(hidden[None]), reverse=True)[0], "float32")

    def _step_layer(
        self,
        layer: Any,
        cache: Tensor,
        values: list[Tensor],
        hidden: Tensor,
        starts: Tensor,
        reads: Tensor,
        writes: Tensor,
    ) -> tuple[Tensor, Tensor]:
        pasts = ops.swapaxes(ops.take(cache, reads, axis=0), 1, 2)  # row, key or value, position, head, feature
        call_row = functools.partial(_taking(layer.weights, self._call_layer), values, layer)
        hidden, pasts = self._framework.map_rows(call_row, (hidden, pasts, starts))
        positions = starts[:, None] + ops.arange(writes.shape[1], dtype="int32")
        news = ops.swapaxes(ops.take_along_axis(pasts, positions[:, None, :, None, None], axis=2), 1, 2)
        return ops.scatter_update(
            cache, ops.reshape(writes, (-1, 1)), ops.reshape(news, (-1, *self._slot_shape))
        ), hidden

    def _call_layer(self, layer: Any, hidden: Tensor, past: Tensor, start: Tensor) -> tuple[Tensor, Tensor]:
        """One row, as a batch of one."""
        hidden, past = hidden[None], past[None]
        keyword, is_pair = self._architecture.cache_keyword, self._architecture.takes_cache_as_pair
        cache = (past[:, 0], past[:, 1]) if is_pair else past
        hidden, cache = layer(hidden, **{keyword: cache, f"{keyword}_update_index": start})
        return hidden[0], (ops.stack(cache, axis=1) if is_pair else cache)[0]


def _kind(layer: Any, index: int, config: Config) -> tuple[Any, ...]:
    """What tells a model's layers apart: a window, RoPE or none, experts or none."""
    traits = [config[field][index] for field in ("layer_types", "no_rope_layers") if config.get(field)]
    return (*traits, *(tuple(weight.shape) for weight in layer.weights))


def _values(weights: Sequence[Any]) -> list[Tensor]:
    """As plain tensors that share the weights' memory. On TensorFlow, `convert_to_tensor` would leave variables."""
    return [ops.stop_gradient(weight.value) for weight in weights]


def _taking(weights: Sequence[Any], function: Function) -> Function:
    """`function`, with the values of these weights as its first argument."""

    def call(values: Sequence[Tensor], *arguments: Any) -> Any:
        with keras.StatelessScope(list(zip(weights, values, strict=True))):
            return function(*arguments)

    return call
