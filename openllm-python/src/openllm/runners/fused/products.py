"""How a product's modules lie side by side, and the adapters' matrices for them."""

import itertools
from typing import Any

import attrs
import numpy as np
from numpy.typing import NDArray

from openllm.kernels.matrix import Matrix, aligned_zeros, pack_floats, round_up
from openllm.kernels.products import LORA, record_of
from openllm.kernels.tiles import LANES
from openllm.models.description import Part, Product
from openllm.weights.adapters import Adapter
from openllm.weights.packed_file import PackedFile


def columns_of(product: Product) -> list[int]:
    """Where each part's outputs begin, and where the last one's end. Each is padded to whole panels."""
    return [*itertools.accumulate((round_up(len(part.rows), LANES) for part in product.parts), initial=0)]


def name_of(part: Part) -> str:
    """A matrix goes by its first part."""
    return f"{part.module}[{part.rows.start}]"


def bounds_name(part: Part) -> str:
    return f"{name_of(part)}.bounds"


def matrices_of(product: Product, file: PackedFile) -> dict[int, Matrix]:
    """By their first columns. Neighbouring parts are one matrix, unless they differ in format."""
    names = zip(columns_of(product), map(name_of, product.parts), strict=False)
    return {column: file.matrix(name) for column, name in names if file.has_matrix(name)}


def biases_of(product: Product, file: PackedFile) -> NDArray[np.float32]:
    """For all its columns."""
    matrices = matrices_of(product, file).values()
    return np.concatenate([np.zeros(each.width, np.float32) if each.bias is None else each.bias for each in matrices])


def pack_loras(product: Product, adapters: list[Adapter]) -> tuple[NDArray[Any], list[Matrix]]:
    """LORA[adapter, part], and the matrices to which it points."""
    places, halves = [], []
    for (row, adapter), (index, (module, rows)) in itertools.product(enumerate(adapters), enumerate(product.parts)):
        if pair := (adapter.lora or {}).get(module):
            places.append((row, index))
            halves += [pack_floats(pair.a), pack_floats(pair.b[rows.start : rows.stop])]
    loras, halves = np.zeros((len(adapters), len(product.parts)), LORA), _end_to_end(halves) if halves else []
    for (row, index), a, b in zip(places, halves[::2], halves[1::2], strict=True):
        loras[row, index] = record_of(a), record_of(b), columns_of(product)[index]
    return loras, halves


def _end_to_end(matrices: list[Matrix]) -> list[Matrix]:
    """Copies in one run of memory, so that a product fetches the next small matrix as it would its own next panel."""
    edges = np.cumsum([0, *(matrix.panels.size for matrix in matrices)])
    memory = aligned_zeros(1, edges[-1] // 4)[0].view(np.uint8)
    np.concatenate([matrix.panels.ravel() for matrix in matrices], out=memory)
    return [
        attrs.evolve(matrix, panels=memory[start:end].reshape(matrix.panels.shape))
        for matrix, (start, end) in zip(matrices, itertools.pairwise(edges), strict=True)
    ]
