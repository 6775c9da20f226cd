"""Turns a checkpoint into the entries of a packed file, a slab at a time."""

import itertools
import math
from collections.abc import Hashable, Iterable, Iterator, Mapping
from typing import Any, Generic, TypeAlias, TypeVar

import attrs
import numpy as np
from numpy.typing import NDArray

from openllm.kernels.formats import BRISK_INT8
from openllm.kernels.matrix import FLOAT_FORMATS, Matrix, pack_floats, padded
from openllm.kernels.quantize import can_quantize, pack_quantized
from openllm.kernels.tiles import LANES
from openllm.models.description import (
    BOUNDS,
    EMBEDDING,
    HEAD,
    LAYER_EMBEDDING,
    Architecture,
    Array,
    Attention,
    Block,
    Convolution,
    Encoder,
    Integers,
    NgramEmbedding,
    Norm,
    Part,
    Product,
    Stack,
    Vector,
)
from openllm.runners.fused.products import bounds_name, name_of
from openllm.runners.fused.widths import head_bits, widths_of
from openllm.weights.cache_precision import row_lengths
from openllm.weights.checkpoint import Checkpoint, QuantizedMatrix
from openllm.weights.ggml_types import BlockMatrix
from openllm.weights.packed_file import Entry, matrix_entries, slabs_of, table_name
from openllm.weights.small_floats import Fp8Matrix
from openllm_core.exceptions import ModelLoadError, UnsupportedError

# float32 changes no weight: the kernels widen 16 bits exactly.
ROUNDINGS = {"auto": None, "float32": None, "float16": "float16", "bfloat16": "bfloat16"}

AnyStack = TypeVar("AnyStack", bound=Stack)
Shape: TypeAlias = tuple[int, ...]


def lengths_name(part: Part) -> str:
    return f"{name_of(part)}.lengths"


def input_gain(gain: NDArray[Any], mixer: Attention) -> NDArray[Any]:
    """The most by which the norm before a mixer multiplies each channel, in any residual stream."""
    return np.asarray(np.abs(gain).reshape(-1, mixer.qkv.depth).max(axis=0))


@attrs.frozen
class _Packer(Generic[AnyStack]):
    checkpoint: Checkpoint
    architecture: AnyStack
    dtype: str | None
    """A 16-bit type to round the weights to."""
    bits: int | None

    def _vectors(self) -> Iterator[Entry]:
        return ((vector.tensor, self._vector(vector)) for vector in dict.fromkeys(self.architecture.find(Vector)))

    def _product(self, product: Product, widths: Mapping[Part, int]) -> Iterator[Entry]:
        """A matrix ends where the next part is stored otherwise. All the experts are cut alike."""
        copies = [*product.copies()]
        kinds = [[widths.get(part) or self._stored_kind(part) for part in copy.parts] for copy in copies]
        cuts = [
            index
            for index in range(1, len(product.parts))
            if product.is_clamped or any(own[index - 1] != own[index] for own in kinds)
        ]
        for copy, (start, end) in itertools.product(copies, itertools.pairwise([0, *cuts, len(product.parts)])):
            parts = copy.parts[start:end]
            yield from matrix_entries(name_of(parts[0]), self._slabs(parts, copy.depth, widths))

    def _widths(self, more: Mapping[Part, int]) -> dict[Part, int]:
        """The bits of the parts that are rounded."""
        wanted = {**widths_of(self.architecture, self.bits), **more} if self.bits else {}
        return {part: bits for part, bits in wanted.items() if self._may_round(part)}

    def _may_round(self, part: Part) -> bool:
        """Of weights that come quantised, only FP8 is rounded again."""
        stored = self.checkpoint.quantized.get(part.module)
        if stored and not isinstance(stored, Fp8Matrix):
            return False
        _, *inputs = stored.shape if stored else self.checkpoint.shapes[f"{part.module}.weight"]
        return can_quantize(self._float_slabs(part, math.prod(inputs)))

    def _stored_kind(self, part: Part) -> Hashable:
        stored = self.checkpoint.quantized.get(part.module)
        return stored.layout() if stored else self._read(f"{part.module}.weight", range(1)).dtype.name

    def _slabs(self, parts: Iterable[Part], depth: int, widths: Mapping[Part, int]) -> Iterator[Matrix]:
        for part in parts:
            module, slabs = part.module, self._unbiased_slabs(part, depth, widths.get(part))
            for rows, slab in zip(slabs_of(part.rows, depth), slabs, strict=True):
                if f"{module}.bias" in self.checkpoint.shapes:
                    slab = attrs.evolve(slab, bias=padded(self._read(f"{module}.bias", rows).astype(np.float32), LANES))
                yield slab

    def _unbiased_slabs(self, part: Part, depth: int, bits: int | None) -> Iterator[Matrix]:
        if bits:
            return (pack_quantized(slab, bits) for slab in self._float_slabs(part, depth))
        stored = self.checkpoint.quantized.get(part.module)
        return stored.slabs(part.rows) if stored else map(pack_floats, self._float_slabs(part, depth))

    def _vector(self, vector: Vector) -> NDArray[np.float32]:
        return np.asarray((self._read(vector.tensor).astype(np.float32) + vector.offset) * vector.factor)

    def _float_slabs(self, part: Part, depth: int) -> Iterator[NDArray[Any]]:
        if part.module in self.checkpoint.quantized:
            return self.checkpoint.quantized[part.module].widened_slabs(part.rows)
        return (self._read(f"{part.module}.weight", rows).reshape(-1, depth) for rows in slabs_of(part.rows, depth))

    def _read(self, name: str, rows: range | None = None) -> NDArray[Any]:
        array = self.checkpoint.read(name, slice(rows.start, rows.stop) if rows else slice(None))
        if array.dtype not in FLOAT_FORMATS:
            raise UnsupportedError(f"{name} is stored as {array.dtype}")
        return array.astype(self.dtype, copy=False) if self.dtype else array

    def _found(self) -> dict[str, Shape]:
        quantized = {f"{module}.weight": matrix.shape for module, matrix in self.checkpoint.quantized.items()}
        return {**self.checkpoint.shapes, **quantized}

    def _check(self, found: dict[str, Shape], more: Mapping[str, Shape]) -> None:
        """Kernels trust their sizes, so every tensor must be just what the config says."""
        expected: dict[str, Shape] = {}
        for name, shape in self.architecture.tensor_shapes():
            expected[name] = shape
            if len(shape) > 1 and (bias := f"{name.removesuffix('weight')}bias") in found:
                expected[bias] = shape[:1]
            if len(expected) > 4 * len(found):  # A config may ask for millions, which no runner should start to build.
                found = {name: found[name] for name in found if name in expected}
                break
        expected |= more
        unused = tuple(f"{module}." for module in self.architecture.unused)
        for name in found:
            if name not in expected and not f"{name}.".startswith(unused) and not name.endswith("rotary_emb.inv_freq"):
                raise UnsupportedError(f"it does not know the tensor {name}")
        for name, shape in expected.items():
            if found.get(name) != shape:
                problem = f"has the shape {found[name]}, not {shape}" if name in found else "is missing"
                raise ModelLoadError(f"The weights do not match config.json: {name} {problem}.")


class EncoderPacker(_Packer[Encoder]):
    def entries(self) -> Iterator[Entry]:
        found = self._found()
        for module in self.architecture.linear_shapes():  # A convolution over patches is a product with their pixels.
            if len(shape := found.get(f"{module}.weight", ())) > 2:
                found[f"{module}.weight"] = shape[0], math.prod(shape[1:])
        self._check(found, {})
        widths = self._widths({})
        yield from self._vectors()
        for array in dict.fromkeys(self.architecture.find(Array)):
            yield from self._array(array)
        for product in dict.fromkeys(self.architecture.find(Product)):
            yield from self._product(product, widths)
            for part in product.parts if product.is_clamped else ():
                bounds = [self._read(f"{part.module}.{bound}") for bound in BOUNDS]
                yield bounds_name(part), np.array(bounds, np.float32).ravel()

    def _unbiased_slabs(self, part: Part, depth: int, bits: int | None) -> Iterator[Matrix]:
        """An encoder's time goes into arithmetic, of which BRISK_INT8 needs less."""
        slabs = super()._unbiased_slabs(part, depth, bits)
        return (attrs.evolve(slab, format=BRISK_INT8) for slab in slabs) if bits == 8 else slabs

    def _array(self, array: Array) -> Iterator[Entry]:
        if matrix := self.checkpoint.quantized.get(array.tensor.removesuffix(".weight")):
            slabs = matrix.widened_slabs(range(array.shape[0]))
        else:
            slabs = (
                self._read(array.tensor, rows) for rows in slabs_of(range(array.shape[0]), math.prod(array.shape[1:]))
            )
        return ((array.tensor, slab) for slab in slabs)


class DecoderPacker(_Packer[Architecture]):
    def entries(self) -> Iterator[Entry]:
        architecture, stored = self.architecture, self._check_all()
        head = Product(architecture.hidden_size, (Part(stored[-1], range(architecture.vocab_size)),))
        widths = self._widths({head.parts[0]: head_bits(self.bits or 0)} if architecture.has_head else {})
        # A tied head is the table too if its blocks have the exact rows, or if the file is to be small.
        is_in_blocks = isinstance(self.checkpoint.quantized.get(stored[0]), BlockMatrix)
        if stored[0] != stored[-1] or not (is_in_blocks or (self.bits == 4 and head.parts[0] in widths)):
            yield from self._table(EMBEDDING, stored[0])
        if architecture.layer_embedding_size:
            yield from self._table(LAYER_EMBEDDING, LAYER_EMBEDDING)
        yield from self._vectors()
        for filter in architecture.find(Convolution):
            if filter.module:
                yield filter.module, self._taps(filter.module)
        for ngrams in architecture.find(NgramEmbedding):
            yield from self._ngram_table(ngrams)
        for block in architecture.find(Block):
            if isinstance(block.body, Attention):
                yield from self._attention_lengths(block.body, block.norm)
        for product in architecture.find(Product):
            yield from self._product(product, widths)
        if architecture.has_head:
            yield from matrix_entries(HEAD, self._slabs(head.parts, head.depth, widths))

    def _table(self, name: str, module: str) -> Iterator[Entry]:
        """It is looked up by row, so only the pages of the tokens in use are ever resident."""
        if matrix := self.checkpoint.quantized.get(module):
            yield from self._quantized_table(name, matrix)
            return
        for rows in slabs_of(range(self.architecture.vocab_size), self.checkpoint.shapes[f"{module}.weight"][1]):
            yield name, self._read(f"{module}.weight", rows)

    def _quantized_table(self, name: str, matrix: QuantizedMatrix) -> Iterator[Entry]:
        if not isinstance(matrix, BlockMatrix) or matrix.order is not None:
            raise UnsupportedError("its embeddings are quantised")
        return matrix_entries(table_name(name), matrix.slabs(range(matrix.shape[0])))

    def _attention_lengths(self, mixer: Attention, norm: Norm | None) -> Iterator[Entry]:
        """What the cache's format is chosen by: the lengths of the rows of `qkv`, and of the columns of `out`."""
        gain = input_gain(self._vector(norm), mixer) if isinstance(norm, Vector) else 1.0
        for part in mixer.qkv.parts:
            for slab in self._float_slabs(part, mixer.qkv.depth):
                yield lengths_name(part), row_lengths(slab, gain)
        (part,) = mixer.out.parts
        by_slab = [row_lengths(slab.T) for slab in self._float_slabs(part, mixer.out.depth)]
        yield lengths_name(part), row_lengths(np.transpose(by_slab))

    def _taps(self, module: str) -> NDArray[np.float32]:
        """As the kernel takes them: the biases, and then a row for each tap."""
        taps, has_bias = self._read(f"{module}.weight")[:, 0].T, f"{module}.bias" in self.checkpoint.shapes
        biases = self._read(f"{module}.bias") if has_bias else np.zeros(taps.shape[1])
        return padded(np.vstack([biases.astype(np.float32), taps.astype(np.float32)]), 1, LANES)

    def _ngram_table(self, ngrams: NgramEmbedding) -> Iterator[Entry]:
        hashing = {each.tensor: self.checkpoint.read(each.tensor) for each in ngrams if isinstance(each, Integers)}
        shards, width = self._shards(ngrams), ngrams.projection.depth // ngrams.sizes.size
        sizes, offsets = (hashing[each.tensor].astype(np.float64) for each in (ngrams.sizes, ngrams.offsets))
        fits = sizes.min() > 0 <= offsets.min() and (sizes + offsets).max() <= sum(shards.values())
        if not fits or any(array.dtype != np.int64 for array in hashing.values()):
            raise ModelLoadError(f"The hashes of {ngrams.table} do not fit it. Download the model again.")
        yield from hashing.items()
        if matrix := self.checkpoint.quantized.get(ngrams.table):
            yield from self._quantized_table(ngrams.table, matrix)
            return
        for name, num_rows in shards.items():
            yield from ((ngrams.table, self._read(name, rows)) for rows in slabs_of(range(num_rows), width))

    def _shards(self, ngrams: NgramEmbedding) -> dict[str, int]:
        """The tensors of a table, which may be saved in parts, with the rows of each."""
        if matrix := self.checkpoint.quantized.get(ngrams.table):
            return {f"{ngrams.table}.weight": matrix.shape[0]}
        shapes = self.checkpoint.shapes
        numbered = (f"{ngrams.table}.shard_{index}.weight" for index in itertools.count())
        names = [*itertools.takewhile(shapes.__contains__, numbered)] or [f"{ngrams.table}.weight"]
        return {name: (shapes.get(name) or (0,))[0] for name in names}

    def _check_all(self) -> list[str]:
        """Return those of the embedding and the head that are stored."""
        architecture, found = self.architecture, self._found()
        stored = [module for module in (EMBEDDING, HEAD) if f"{module}.weight" in found]
        tables = stored if architecture.is_tied and stored else [EMBEDDING, HEAD]
        if not architecture.has_head:
            stored = tables = [EMBEDDING]
        more: dict[str, Shape] = {
            f"{module}.weight": (architecture.vocab_size, architecture.hidden_size) for module in tables
        }
        for ngrams in architecture.find(NgramEmbedding):
            width = ngrams.projection.depth // ngrams.sizes.size
            more |= {name: (num_rows, width) for name, num_rows in self._shards(ngrams).items()}
        self._check(found, more)
        return stored
