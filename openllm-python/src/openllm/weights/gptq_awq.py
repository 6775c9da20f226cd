"""A GPTQ or AWQ checkpoint's matrices, moved into the kernels' layout with every code and zero point unchanged.

A weight is `scale * (code - zero)`. Codes and zero points are packed into 32-bit words, the first in the lowest bits.

    tensor    GPTQ                        AWQ
    qweight   [word of inputs, output]    [input, word of outputs]
    qzeros    [group, word of outputs]    the same
    scales    [group, output]             the same
    g_idx     each input's group          none: a group is a run of inputs
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import attrs
import numpy as np
from numpy.typing import NDArray

from openllm.kernels.blocks import with_zero_points
from openllm.kernels.formats import SPAN
from openllm.kernels.matrix import WIDEST_GROUP, Matrix, round_up
from openllm.weights.naming import Tensors
from openllm.weights.packed_file import slabs_of
from openllm.weights.quantized_config import Quantization
from openllm_core.exceptions import ModelLoadError

TENSORS = ("qweight", "qzeros", "scales", "g_idx")
_WORD_BITS = 32
_AWQ_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]
"""Where each of a word's eight outputs lies: the even ones come first."""
_LEAST_FLOAT16_STEP = 2.0**-24


class _Grid(NamedTuple):
    bits: int
    group_size: int
    """The kernels', which divides the checkpoint's."""
    order: tuple[int, ...] | None
    """The inputs, sorted by group, if act-order has scattered the groups."""


@attrs.frozen
class GroupedMatrix:
    _files: Tensors
    _quantization: Quantization
    name: str
    bits: int
    width: int
    depth: int

    @property
    def shape(self) -> tuple[int, int]:
        return self.width, self.depth

    def layout(self) -> _Grid:
        groups = self._groups()
        is_sorted = bool((np.diff(groups) >= 0).all())
        order = None if is_sorted else tuple(np.argsort(groups, kind="stable").tolist())
        run = round_up(int(np.count_nonzero(groups == 0)), SPAN)
        return _Grid(self.bits, math.gcd(run, round_up(self.depth, SPAN), WIDEST_GROUP), order)

    def slabs(self, all_rows: range) -> Iterator[Matrix]:
        layout, words = self.layout(), self._words("qweight")
        # Padding stands for the inputs past the last, which are zeros.
        padding = range(self.depth, round_up(self.depth, layout.group_size))
        order = None if layout.order is None else np.array([*layout.order, *padding], np.int32)
        groups = np.sort(self._groups())[:: layout.group_size]
        grids = self._float16_scales()[:, groups], self._zeros()[:, groups]
        for rows in slabs_of(all_rows, self.depth):
            codes = self._codes(words, rows)
            codes = codes if order is None else codes.take(order[: self.depth], axis=1)
            scales, zeros = (grid[rows.start : rows.stop] for grid in grids)
            yield attrs.evolve(with_zero_points(codes, scales, zeros, self.bits, layout.group_size).pack(), order=order)

    def widened_slabs(self, all_rows: range) -> Iterator[NDArray[np.float32]]:
        words, groups = self._words("qweight"), self._groups()
        grids = self._read("scales").T.astype(np.float32), self._zeros()
        for rows in slabs_of(all_rows, self.depth):
            scales, zeros = (grid[rows.start : rows.stop, groups] for grid in grids)
            yield np.ascontiguousarray(scales * (self._codes(words, rows).astype(np.float32) - zeros))

    def _codes(self, words: NDArray[np.uint32], rows: range) -> NDArray[np.uint8]:
        """As [output, input]."""
        if self._quantization.method == "gptq":
            return self._unpack(words[:, rows.start : rows.stop].T)[:, : self.depth]
        first, skipped = divmod(rows.start, len(_AWQ_NIBBLES))
        return self._unpack(words[:, first : -(-rows.stop // len(_AWQ_NIBBLES))]).T[skipped : skipped + len(rows)]

    def _zeros(self) -> NDArray[np.uint8]:
        """As [output, group]."""
        words = self._words("qzeros")
        if self._quantization.format == "gptq":
            # The first format stores each zero point less one. A 0 then borrows from its neighbour in the word.
            words = words + np.uint32((2**_WORD_BITS - 1) // (2**self.bits - 1))
        return self._unpack(words).T[: self.width]

    def _float16_scales(self) -> NDArray[np.float16]:
        """As [output, group]. A bfloat16 scale fits exactly, unless it is so small that only its last bits go."""
        stored = self._read("scales").T.astype(np.float32)
        with np.errstate(over="ignore", invalid="ignore"):
            scales = stored.astype(np.float16)
            if not (np.abs(scales - stored) <= _LEAST_FLOAT16_STEP / 2).all():
                raise ModelLoadError(
                    f"{self.name}.scales holds numbers that float16 cannot, so the kernels would change the weights. "
                    "Take a checkpoint with float16 scales."
                )
        return scales

    def _groups(self) -> NDArray[np.intp]:
        """Each input's group. `dynamic` may give a module another group size than the config's."""
        shapes, size = self._files.shapes, min(self._quantization.group_size, self.depth)
        num_groups, inputs = shapes[f"{self.name}.scales"][0], np.arange(self.depth)
        if f"{self.name}.g_idx" in shapes:
            groups = self._read("g_idx").astype(np.intp)
            size = int(np.count_nonzero(groups == 0))
        else:
            size = size if -(-self.depth // size) == num_groups else -(-self.depth // num_groups)
            groups = inputs // size
        is_whole_spans = size > 0 and (num_groups == 1 or size % SPAN == 0)
        if not (is_whole_spans and np.array_equal(np.sort(groups), inputs // size) and groups.max() == num_groups - 1):
            raise _damaged(f"the inputs of {self.name} are not in {num_groups} groups of a multiple of {SPAN}")
        return groups

    def _unpack(self, words: NDArray[np.uint32]) -> NDArray[np.uint8]:
        """The numbers in each row of words."""
        numbers = np.ascontiguousarray(words).view(np.uint8)
        if self.bits == 4:
            numbers = np.stack([numbers & 15, numbers >> 4], axis=-1)
        if self._quantization.method == "awq":
            numbers = numbers.reshape(*words.shape, -1).take(_AWQ_NIBBLES, axis=-1)
        return numbers.reshape(len(words), -1)

    def _words(self, tensor: str) -> NDArray[np.uint32]:
        words = self._read(tensor)
        if words.dtype not in (np.int32, np.uint32):
            raise _damaged(f"{self.name}.{tensor} is {words.dtype}, not int32")
        return words.view(np.uint32)

    def _read(self, tensor: str) -> NDArray[Any]:
        return self._files.read(f"{self.name}.{tensor}")


def grouped_matrices(files: Tensors, quantization: Quantization) -> dict[str, GroupedMatrix]:
    """By module. The tensors tell which were quantised, as each tool has its own way to list those that it left."""
    modules = [name.removesuffix(".qweight") for name in files.shapes if name.endswith(".qweight")]
    return {module: _measure(files, quantization, module) for module in modules}


def _measure(files: Tensors, quantization: Quantization, module: str) -> GroupedMatrix:
    """Kernels trust their sizes, so the tensors must agree with each other."""
    qweight, qzeros, scales, g_idx = (files.shapes.get(f"{module}.{tensor}", ()) for tensor in TENSORS)
    for tensor, shape in zip(TENSORS, (qweight, qzeros, scales), strict=False):
        if len(shape) != 2 or 0 in shape:
            raise _damaged(f"{module}.{tensor} is missing or no matrix")
    is_awq, (num_groups, width) = quantization.method == "awq", scales
    bits = 8 if not is_awq and qzeros[1] * _WORD_BITS >= 8 * width else 4
    per_word = _WORD_BITS // bits
    depth = qweight[0] if is_awq else g_idx[0] if g_idx else qweight[0] * per_word
    words_across, words_down = -(-width // per_word), -(-depth // per_word)
    expected = (depth, words_across) if is_awq else (words_down, width)
    if qweight != expected or qzeros != (num_groups, words_across) or g_idx not in ((), (depth,)):
        raise _damaged(f"the shapes of {module}'s tensors are not those of {bits}-bit {quantization.method.upper()}")
    return GroupedMatrix(files, quantization, module, bits, width, depth)


def _damaged(problem: str) -> ModelLoadError:
    return ModelLoadError(f"The weights do not match the quantisation config: {problem}. Get the model again.")
