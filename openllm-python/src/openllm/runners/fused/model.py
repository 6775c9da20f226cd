"""A packed model and its adapters, described to the decoder kernel."""

import itertools
from collections.abc import Iterable
from typing import Any

import attrs
import numpy as np
from numpy.typing import NDArray

from openllm.kernels.decoder import GATE_UP, LAYER, LORA, MODEL, MOST_PARTS, QKV, Weights
from openllm.kernels.matrix import MATRIX, Matrix, address, aligned_zeros, pack_floats
from openllm.kernels.mixers.attention import page_bytes
from openllm.models.description import Architecture, layer_name
from openllm.runners.fused.packing import EMBEDDING, FINAL_GAIN, HEAD, LAYER_GAINS, product_name
from openllm.weights.adapters import Adapter
from openllm.weights.packed_file import PackedFile


class FusedModel:
    """It owns the memory to which the addresses in `weights` point."""

    def __init__(
        self, architecture: Architecture, file: PackedFile, adapters: Iterable[Adapter], cache_formats: list[int]
    ) -> None:
        self.architecture = architecture
        self.embedding = file.arrays[EMBEDDING]
        self._page_bytes = [page_bytes(architecture.head_size, format) for format in cache_formats]
        self.block_bytes = architecture.num_kv_heads * sum(self._page_bytes)
        self.adapter_indices: dict[str, int] = {}
        self._file = file
        self._lora_matrices: list[Matrix] = []
        matrices = np.zeros((architecture.num_layers, len(architecture.products)), MATRIX)
        for layer, product in np.ndindex(matrices.shape):
            matrices[layer, product] = file.matrix(product_name(layer, product)).record()
        layers = self._describe_layers(cache_formats)
        self.weights = Weights(self._describe(), layers, matrices, self._pack_loras(list(adapters)))

    def _describe(self) -> Any:
        architecture, model = self.architecture, np.zeros(1, MODEL)[0]
        model["head"] = self._file.matrix(HEAD).record()
        model["final_gain"] = address(self._file.arrays[FINAL_GAIN])
        for name in ("hidden_size", "num_kv_heads", "group_size", "head_size", "epsilon"):
            model[name] = getattr(architecture, name)
        _, model["key_column"], model["value_column"], _ = architecture.products[QKV].columns
        _, model["up_column"], _ = architecture.products[GATE_UP].columns
        model["block_bytes"] = self.block_bytes
        return model

    def _describe_layers(self, cache_formats: list[int]) -> NDArray[Any]:
        architecture = self.architecture
        layers = np.zeros(architecture.num_layers, LAYER)
        for field, module in LAYER_GAINS.items():
            layers[field] = [address(self._file.arrays.get(layer_name(layer, module))) for layer in range(len(layers))]
        layers["window"] = [window or architecture.context_length for window in architecture.windows]
        layers["num_rotary_pairs"] = [architecture.num_rotary_pairs(layer) for layer in range(len(layers))]
        layers["cache_format"], layers["page_bytes"] = cache_formats, self._page_bytes
        layers["block_offset"] = architecture.num_kv_heads * np.cumsum([0, *self._page_bytes[:-1]])
        return layers

    def _pack_loras(self, adapters: list[Adapter]) -> NDArray[Any]:
        self.adapter_indices = {adapter.name: index for index, adapter in enumerate(adapters)}
        products = self.architecture.products
        loras = np.zeros((len(adapters), self.architecture.num_layers, len(products), MOST_PARTS), LORA)
        for adapter, table in zip(adapters, loras, strict=True):
            places, halves = [], []
            for layer, product in np.ndindex(table.shape[:2]):
                for index, (module, rows) in enumerate(products[product].parts):
                    if pair := (adapter.lora or {}).get(layer_name(layer, module)):
                        places.append((layer, product, index))
                        halves += [pack_floats(pair.a), pack_floats(pair.b[rows.start : rows.stop])]
            halves = _end_to_end(halves)
            self._lora_matrices += halves
            for (layer, product, index), a, b in zip(places, halves[::2], halves[1::2], strict=True):
                table[layer, product, index] = (a.record(), b.record(), products[product].columns[index])
        return loras


def _end_to_end(matrices: list[Matrix]) -> list[Matrix]:
    """Copies in one run of memory, so that a product fetches the next small matrix as it would its own next panel."""
    edges = np.cumsum([0, *(matrix.panels.size for matrix in matrices)])
    memory = aligned_zeros(1, edges[-1] // 4)[0].view(np.uint8)
    np.concatenate([matrix.panels.ravel() for matrix in matrices], out=memory)
    return [
        attrs.evolve(matrix, panels=memory[start:end].reshape(matrix.panels.shape))
        for matrix, (start, end) in zip(matrices, itertools.pairwise(edges), strict=True)
    ]
