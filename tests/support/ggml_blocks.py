"""Random tensors of ggml's quantised types, and a checkpoint that has some."""

import zlib

import gguf
import numpy as np

from openllm.weights.ggml_types import BLOCKS, BlockMatrix

TYPES = {gguf.GGMLQuantizationType(type_id).name: type_id for type_id in BLOCKS}
_HALVES = {
    "Q4_1": (0, 2),
    "Q5_1": (0, 2),
    "Q2_K": (80, 82),
    "Q3_K": (108,),
    "Q4_K": (0, 2),
    "Q5_K": (0, 2),
    "Q6_K": (208,),
}
"""Where a block has its float16 numbers, if that is not just its start."""


def dequantize(name, raw):
    return gguf.dequantize(raw, gguf.GGMLQuantizationType[name])


def random_blocks(name, shape, seed=0, size=1.0):
    """Every bit is random, but for the scales, which make weights of about that size."""
    rng, (count, num_bytes) = np.random.default_rng(seed), BLOCKS[TYPES[name]]
    raw = rng.integers(256, size=(shape[0], shape[1] // count, num_bytes), dtype=np.uint8)
    if name == "MXFP4":
        raw[..., 0] = 124 + int(np.log2(size)) + raw[..., 0] % 3
        return raw.reshape(shape[0], -1)
    units = {
        at: rng.uniform(0.5, 1, (*raw.shape[:2], 1)) * rng.choice([-1, 1], (*raw.shape[:2], 1))
        for at in _HALVES.get(name, (0,))
    }
    factor = 1.0
    for _ in range(2):
        for at, unit in units.items():
            raw[..., at : at + 2] = (unit * factor).astype(np.float16).view(np.uint8)
        factor *= size / dequantize(name, raw.reshape(shape[0], -1)).std()
    return raw.reshape(shape[0], -1)


def block_matrix(name, raw, order=None):
    count, num_bytes = BLOCKS[TYPES[name]]
    shape = len(raw), raw.shape[1] // num_bytes * count
    return BlockMatrix(TYPES[name], shape, lambda rows: raw[rows.start : rows.stop], order)


class BlockCheckpoint:
    """A checkpoint in which random blocks take the place of each module that `choose` names a type for.

    With `is_widened` it has the same weights as floats.
    """

    def __init__(self, source, choose, *, is_widened=False):
        self._source, self._floats, self.shapes, self.quantized = source, {}, dict(source.shapes), {}
        for tensor, shape in source.shapes.items():
            module = tensor.removesuffix(".weight")
            if len(shape) == 2 and (name := choose(module)):
                raw = random_blocks(name, shape, zlib.crc32(module.encode()), float(source.read(tensor).std()))
                if is_widened:
                    self._floats[tensor] = dequantize(name, raw)
                else:
                    self.quantized[module] = block_matrix(name, raw)
                    del self.shapes[tensor]

    def read(self, name, rows=slice(None)):
        return self._floats[name][rows] if name in self._floats else self._source.read(name, rows)
