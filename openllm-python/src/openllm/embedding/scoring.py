"""A cross-encoder's classification head, after a transformer on the fused kernels."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from openllm.embedding.head import POOLS
from openllm.embedding.layers import Layer, activation, layer_norm, linear
from openllm.embedding.transformer import Floats, Input, Transformer, Work
from openllm.models.description import Stack
from openllm.models.encoders.family import Classifier
from openllm.weights.folder import FolderCheckpoint


class Scorer:
    def __init__(self, inner: Transformer, classifier: Classifier, backbone: Stack, folder: Path) -> None:
        self.runner_name, self.is_padded = inner.runner_name, inner.is_padded
        self.vocab_size, self.context_length = inner.vocab_size, inner.context_length
        self.max_batch_tokens = inner.max_batch_tokens
        self._inner, self._classifier = inner, classifier
        tensors, size = FolderCheckpoint(folder, backbone.naming, may_change=True), backbone.hidden_size
        self._layers: list[Layer] = []
        if classifier.dense:
            activate = activation(f"torch.nn.{classifier.activation}", folder)
            self._layers += [linear(tensors, classifier.dense, size, size), activate]
        if classifier.norm:
            self._layers.append(layer_norm(tensors, classifier.norm, size, backbone.epsilon))
        self._layers.append(linear(tensors, classifier.out, size, 1))

    def run(self, batch: Sequence[Input]) -> Work[list[Floats]]:
        if self._classifier.padding_id is not None:
            batch = [self._without_padding(item) for item in batch]
        states = yield from self._inner.run(batch)
        _, pool = POOLS[self._classifier.pooling]
        x = np.array([pool(each, 0) for each in states])
        for layer in self._layers:
            x = layer(x)
        return list(x)

    def _without_padding(self, item: Input) -> Input:
        """In a model that reads from left to right, what follows the pooled token has no bearing on it."""
        places = range(len(item.token_ids) - 1, 0, -1)
        last = next((place for place in places if item.token_ids[place] != self._classifier.padding_id), 0)
        return Input(item.token_ids[: last + 1])
