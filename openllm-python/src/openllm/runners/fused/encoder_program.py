"""Turns an encoder's description and its packed weights into stages of instructions."""

import math
from collections.abc import Callable

import numpy as np

from openllm.kernels.matrix import address, round_up
from openllm.kernels.mixers.whole_attention import attend_whole, lay_out, scratch_size
from openllm.kernels.program import Words
from openllm.kernels.tiles import LANES
from openllm.models.description import Attention, Block, Dense, DistanceBiases, Encoder
from openllm.runners.fused import feed_forward
from openllm.runners.fused.builder import Builder, Floats
from openllm.weights.packed_file import PackedFile

_NO_WINDOW = 2**40
_LOG2_E = math.log2(math.e)


class EncoderProgram:
    """A stage ends where attention needs the keys of a whole input. Within it, rows do not depend on each other.

    Only `hidden` and the slots carry anything from one stage to the next.
    """

    def __init__(self, encoder: Encoder, file: PackedFile) -> None:
        self.code = code = Builder(encoder, file, [])
        self.hidden = code.buffer("hidden", encoder.hidden_size)
        self.stages: list[Words] = []
        self._size, self._num_taken = encoder.hidden_size, 0
        widths = [(mixer.num_heads, mixer.num_kv_heads, mixer.head_size) for mixer in encoder.find(Attention)]
        self._query_width = max((count * round_up(size, LANES) for count, _, size in widths), default=0)
        self._key_width = max((count * round_up(size, LANES) for _, count, size in widths), default=0)
        # A stage reads one layer's slots while it writes the next one's, so there is room for two.
        self.slot_size = 2 * (self._query_width + 2 * self._key_width)
        if encoder.first_norm:
            code.normalize(self.hidden, encoder.first_norm, self.hidden)
        for layer in encoder.layers:
            for block in layer.blocks:
                self._block(block)
            if layer.scalar:
                code.add(self.hidden, 0.0, self.hidden, self._size, float(code.array(layer.scalar)[0]))
        if encoder.final_norm:
            code.normalize(self.hidden, encoder.final_norm, self.hidden)
        self.stages.append(self._take())

    def apart(self, width: int, write: Callable[[Floats], Floats]) -> tuple[Floats, Words, Floats]:
        """A short program outside the layers, with its input and its output."""
        x = self.code.buffer("input", width)
        out = write(x)
        return x, self._take(), out

    def _take(self) -> Words:
        first, self._num_taken = self._num_taken, len(self.code.instructions)
        return np.concatenate([np.zeros(0, np.int64), *(each.words for each in self.code.instructions[first:])])

    def _block(self, block: Block) -> None:
        code, body, hidden = self.code, block.body, self.hidden
        x = code.normalize(hidden, block.norm, code.buffer("normed", self._size)) if block.norm else hidden
        assert isinstance(body, Attention | Dense)
        last = (
            (body.down, feed_forward.dense(code, body, x))
            if isinstance(body, Dense)
            else (body.out, self._attend(body, x))
        )
        if block.post_norm or block.scale != 1:
            out = code.project(*last, code.buffer("branch", self._size))
            code.add(
                code.normalize(out, block.post_norm, out) if block.post_norm else out, block.scale, hidden, self._size
            )
        else:
            code.project(*last, hidden, accumulate=True)
        if block.sum_norm:
            code.normalize(hidden, block.sum_norm, hidden)

    def _attend(self, mixer: Attention, x: Floats) -> Floats:
        code, size = self.code, mixer.head_size
        parts, queries = code.project_parts(mixer.qkv, x), len(self.stages) % 2 * self.slot_size // 2
        keys = queries + self._query_width
        heads = mixer.num_kv_heads, size, queries, keys, keys + self._key_width, mixer.group_size
        table, num_pairs = code.rope_table(mixer.rope), len(mixer.rope.frequencies) if mixer.rope else 0
        instruction = lay_out(
            heads=heads,
            turning=(address(table), table.shape[1], num_pairs, mixer.rope.num_sections if mixer.rope else 1),
            queries=parts[0],
            keys=parts[1],
            values=parts[-1],
            query_gain=mixer.query_norm and code.array(mixer.query_norm),
            key_gain=mixer.key_norm and code.array(mixer.key_norm),
            value_gain=np.ones(size, np.float32) if mixer.normalizes_values else None,
            epsilon=code.epsilon,
        )
        code.emit(instruction)
        self.stages.append(self._take())

        biases, attended = mixer.distance_biases, code.buffer("attended", mixer.out.depth)
        instruction = attend_whole(
            heads=heads,
            scale=mixer.scale * _LOG2_E,
            window=mixer.window or _NO_WINDOW,
            score_cap=mixer.score_cap * _LOG2_E,
            biases=biases and self._by_distance(biases),
            reach=len(biases.buckets) // 2 if biases else 0,
            out=attended,
        )
        code.emit(instruction, scratch_size(size))
        return attended

    def _by_distance(self, biases: DistanceBiases) -> Floats:
        buckets = np.pad(biases.buckets[::-1], LANES - 1, "edge")
        return np.ascontiguousarray(self.code.array(biases.table)[buckets].T, np.float32) * np.float32(_LOG2_E)
