"""Turns a checkpoint into the entries of a packed file, a slab at a time."""

import itertools
from collections.abc import Iterator
from typing import Any, SupportsIndex

import attrs
import numpy as np
from numpy.typing import NDArray

from openllm.kernels.decoder import OUT, QKV
from openllm.kernels.matrix import FLOAT_FORMATS, Matrix, pack_floats, padded
from openllm.kernels.quantize import HEAD_BITS, can_quantize, pack_quantized
from openllm.kernels.tiles import LANES
from openllm.models.description import Architecture, Part, layer_name
from openllm.weights.cache_precision import row_lengths
from openllm.weights.checkpoint import Checkpoint
from openllm.weights.packed_file import Entry, matrix_entries, slabs_of
from openllm_core.exceptions import ModelLoadError, UnsupportedError

EMBEDDING, HEAD, FINAL_GAIN = "model.embed_tokens", "lm_head", "model.norm"
LAYER_GAINS = {
    "attention_gain": "input_layernorm",
    "mlp_gain": "post_attention_layernorm",
    "query_gain": "self_attn.q_norm",
    "key_gain": "self_attn.k_norm",
}


def product_name(layer: int, product: SupportsIndex) -> str:
    return layer_name(layer, f"product{product}")


def lengths_name(layer: int, product: SupportsIndex, part: int) -> str:
    return f"{product_name(layer, product)}.lengths{part}"


@attrs.frozen
class Packer:
    checkpoint: Checkpoint
    architecture: Architecture
    dtype: str | None
    """A 16-bit type to round the weights to."""
    bits: int | None

    def entries(self) -> Iterator[Entry]:
        architecture, vocabulary = self.architecture, range(self.architecture.vocab_size)
        found = dict(self.checkpoint.shapes)
        found |= {f"{module}.weight": matrix.shape for module, matrix in self.checkpoint.quantized.items()}
        stored = [module for module in (EMBEDDING, HEAD) if f"{module}.weight" in found]
        if stored and stored[0] in self.checkpoint.quantized:
            raise UnsupportedError("its embeddings are quantised")
        self._check(found, stored)
        self._check_stacks()
        # Looked up by row, so only the pages of the tokens in use are ever resident.
        for rows in slabs_of(vocabulary, architecture.hidden_size):
            yield EMBEDDING, self._read(f"{stored[0]}.weight", rows)
        for module in self._gain_sizes():
            yield module, self._read(f"{module}.weight").astype(np.float32)
        for layer in range(architecture.num_layers):
            for index, product in enumerate(architecture.products):
                parts = [Part(layer_name(layer, part.module), part.rows) for part in product.parts]
                yield from matrix_entries(product_name(layer, index), self._slabs(parts, product.depth, self.bits))
            yield from self._attention_lengths(layer)
        head = self._slabs([Part(stored[-1], vocabulary)], architecture.hidden_size, self.bits and HEAD_BITS)
        yield from matrix_entries(HEAD, head)

    def _slabs(self, parts: list[Part], depth: int, bits: int | None) -> Iterator[Matrix]:
        floats = [part.module for part in parts if part.module not in self.checkpoint.quantized]
        is_mixed = len({self._read(f"{module}.weight", range(1)).dtype for module in floats}) > 1

        if bits and not all(can_quantize(self._float_slabs(part, depth)) for part in parts):
            bits = None

        def pack(module: str, rows: range) -> Matrix:
            weights = self._read(f"{module}.weight", rows)
            weights = weights.astype(np.float32) if is_mixed else weights
            return pack_quantized(weights, bits) if bits else pack_floats(weights)

        for module, all_rows in parts:
            runs = slabs_of(all_rows, depth)
            slabs = (
                (pack(module, rows) for rows in runs)
                if module in floats
                else self.checkpoint.quantized[module].slabs(all_rows)
            )
            for rows, slab in zip(runs, slabs, strict=True):
                if f"{module}.bias" in self.checkpoint.shapes:
                    slab = attrs.evolve(slab, bias=padded(self._read(f"{module}.bias", rows).astype(np.float32), LANES))
                yield slab

    def _attention_lengths(self, layer: int) -> Iterator[Entry]:
        """What the cache's format is chosen by: the lengths of QKV's rows and of OUT's columns."""
        gain = self._read(f"{layer_name(layer, LAYER_GAINS['attention_gain'])}.weight").astype(np.float32)
        qkv, out = self.architecture.products[QKV], self.architecture.products[OUT]
        for index, (module, rows) in enumerate(qkv.parts):
            for slab in self._float_slabs(Part(layer_name(layer, module), rows), qkv.depth):
                yield lengths_name(layer, QKV, index), row_lengths(slab, gain)
        ((module, rows),) = out.parts
        by_slab = [row_lengths(slab.T) for slab in self._float_slabs(Part(layer_name(layer, module), rows), out.depth)]
        yield lengths_name(layer, OUT, 0), row_lengths(np.transpose(by_slab))

    def _float_slabs(self, part: Part, depth: int) -> Iterator[NDArray[Any]]:
        if part.module in self.checkpoint.quantized:
            return self.checkpoint.quantized[part.module].widened_slabs(part.rows)
        return (self._read(f"{part.module}.weight", rows) for rows in slabs_of(part.rows, depth))

    def _read(self, name: str, rows: range | None = None) -> NDArray[Any]:
        array = self.checkpoint.read(name, slice(rows.start, rows.stop) if rows else slice(None))
        if array.dtype not in FLOAT_FORMATS:
            raise UnsupportedError(f"{name} is stored as {array.dtype}")
        return array.astype(self.dtype, copy=False) if self.dtype else array

    def _gain_sizes(self) -> dict[str, int]:
        architecture = self.architecture
        sizes = [architecture.hidden_size] * 2 + [architecture.head_size] * 2 * architecture.has_qk_norm
        return {FINAL_GAIN: architecture.hidden_size} | {
            layer_name(layer, module): size
            for layer in range(architecture.num_layers)
            for module, size in zip(LAYER_GAINS.values(), sizes, strict=False)
        }

    def _check_stacks(self) -> None:
        """A product rounds and reorders its input once, for all its modules."""
        for layer, product in itertools.product(range(self.architecture.num_layers), self.architecture.products):
            modules = [layer_name(layer, part.module) for part in product.parts]
            layouts = {
                self.checkpoint.quantized[module].layout() if module in self.checkpoint.quantized else None
                for module in modules
            }
            if len(layouts) > 1:
                raise UnsupportedError(f"{modules[0]} and the modules beside it differ in bits, groups or act-order")

    def _check(self, found: dict[str, tuple[int, ...]], stored_tables: list[str]) -> None:
        """Kernels trust their sizes, so every tensor must be just what the config says."""
        architecture = self.architecture
        tables = stored_tables if architecture.is_tied and stored_tables else [EMBEDDING, HEAD]
        linears = architecture.linear_shapes()
        expected: dict[str, tuple[int, ...]] = {f"{module}.weight": shape for module, shape in linears.items()}
        expected |= {f"{module}.bias": shape[:1] for module, shape in linears.items() if f"{module}.bias" in found}
        expected |= {f"{module}.weight": (size,) for module, size in self._gain_sizes().items()}
        expected |= {f"{module}.weight": (architecture.vocab_size, architecture.hidden_size) for module in tables}
        if unknown := [name for name in found if name not in expected and not name.endswith("rotary_emb.inv_freq")]:
            raise UnsupportedError(f"it does not know the tensor {unknown[0]}")
        for name, shape in expected.items():
            if found.get(name) != shape:
                problem = f"has the shape {found[name]}, not {shape}" if name in found else "is missing"
                raise ModelLoadError(f"The weights do not match config.json: {name} {problem}.")
