"""Runs an encoder on inputs of any lengths, packed end to end.

A row's result is the same, bit for bit, whatever inputs lie beside its own.
"""

import contextlib
import functools
import itertools
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

from openllm.kernels.matrix import address, aligned_zeros, round_up
from openllm.kernels.mixers.whole_attention import ROWS_PER_TASK
from openllm.kernels.program import BATCH, Words, run
from openllm.kernels.quantize import BITS
from openllm.kernels.team import team_of
from openllm.kernels.tiles import LANES
from openllm.machine.cpus import usable_cpus
from openllm.models.description import Activation, Array, Attention, Encoder, LayerNorm, Norm, Product, Vector
from openllm.runners.fused.builder import MOST_ROWS, Floats
from openllm.runners.fused.encoder_program import EncoderProgram
from openllm.runners.fused.packing import ROUNDINGS, EncoderPacker
from openllm.weights.checkpoint import Checkpoint
from openllm.weights.packed_file import PackedFile
from openllm_core.backend import ModelFiles
from openllm_core.engine_config import EngineConfig
from openllm_core.exceptions import UnsupportedError

Result = TypeVar("Result")

_FEWEST_PASS_ROWS = 48
_KEPT_SLOTS = 2 * MOST_ROWS
_PIECE_PRODUCTS = 5e9
"""Multiplications in a piece of work, for each thread: about a tenth of a second."""


def load_encoder(
    encoder: Encoder, open_checkpoint: Callable[[], Checkpoint], files: ModelFiles, name: str, config: EngineConfig
) -> "FusedEncoder":
    """The checkpoint is opened only to pack the weights. `name` tells their file from the model's others."""
    if config.dtype not in ROUNDINGS:
        raise UnsupportedError(f"it has no dtype {config.dtype}", param="dtype")
    bits, rounding = BITS.get(config.quantize or ""), ROUNDINGS[config.dtype]
    file = PackedFile(
        files.cache_dir,
        f"{name}-{rounding or 'stored'}-{config.quantize if bits else 'whole'}",
        lambda: EncoderPacker(open_checkpoint(), encoder, rounding, bits).entries(),
        files.reading,
    )
    return FusedEncoder(encoder, file, config.threads or usable_cpus())


def finish(pieces: Generator[None, None, Result]) -> Result:
    while True:
        try:
            next(pieces)
        except StopIteration as stop:
            result: Result = stop.value
            return result


class _Pass(NamedTuple):
    """Rows that go through a stage together."""

    hidden: Floats
    positions: Floats
    runs: Words


class FusedEncoder:
    """One thread at a time calls it. Several runs of `pieces` may take turns."""

    def __init__(self, encoder: Encoder, file: PackedFile, num_threads: int) -> None:
        self.description, self.weights = encoder, file
        self._program = EncoderProgram(encoder, file)
        self._team = team_of(num_threads)
        self._scratch = aligned_zeros(num_threads, self._program.code.scratch_size)
        self._loaded: _Pass | None = None
        self._spare_slots: list[Floats] = []
        self._apart: dict[object, tuple[Floats, Words, Floats]] = {}
        self._attention_width = max((mixer.out.depth for mixer in encoder.find(Attention)), default=0)
        self._stage_weights = sum(each.num_weights for each in encoder.find(Product)) / max(len(encoder.layers), 1)

    def encode(self, x: NDArray[Any], lengths: Sequence[int], positions: ArrayLike | None = None) -> Floats:
        return finish(self.pieces(x, lengths, positions))

    def pieces(
        self, x: NDArray[Any], lengths: Sequence[int], positions: ArrayLike | None = None, *, firsts_only: bool = False
    ) -> Generator[None, None, Floats]:
        """`encode`, which yields after each short piece of work. `positions` is [row] or [row, axis].

        With `firsts_only` it gives each input's first row, and spares the others most of the last layer.
        """
        if x.shape != (sum(lengths), self.description.hidden_size):
            raise ValueError(f"Rows of the shape {x.shape} are not the encoder's inputs.")
        starts = np.cumsum(lengths) - lengths
        if positions is None:
            positions = np.arange(len(x)) - np.repeat(starts, lengths)
        hidden, positions, first = np.array(x, np.float32), np.asarray(positions, np.float32), 0
        try:
            for group in self._groups(lengths):
                rows = slice(first, first := first + sum(group))
                yield from self._encode_group(hidden[rows], positions[rows], group, firsts_only)
        finally:  # A run that is given up must not keep its rows alive.
            if self._loaded and self._loaded.hidden.base is hidden:
                self._loaded = None
        return hidden[starts] if firsts_only else hidden

    def working_bytes(self, length: int) -> int:
        """What `pieces` takes for one long input: its rows, a copy of them, and its slots."""
        return 4 * length * (2 * self.description.hidden_size + self._program.slot_size)

    def project(self, product: Product, x: NDArray[Any], activation: Activation | None = None) -> Floats:
        """For a product of one part."""
        code, size = self._program.code, len(product.parts[0].rows)

        def write(rows: Floats) -> Floats:
            out = code.project(product, rows, "output")
            return code.activate(activation, out, out, size) if activation else out

        return self._apply((product, activation), write, x.reshape(len(x), product.depth), size)

    def normalize(self, norm: Norm, x: NDArray[Any]) -> Floats:
        code, size = self._program.code, (norm.gain if isinstance(norm, LayerNorm) else norm).size
        write = functools.partial(code.normalize, gain=norm, out=code.buffer("output", size))
        return self._apply(norm, write, x.reshape(len(x), size), size)

    def array(self, array: Array | Vector) -> Floats:
        return np.asarray(self.weights.arrays[array.tensor], np.float32)

    def rows(self, table: Array, indices: ArrayLike) -> Floats:
        """All the table's axes but the last count as one."""
        stored = self.weights.arrays[table.tensor].reshape(-1, table.shape[-1])
        return np.asarray(stored.take(np.asarray(indices, np.intp), axis=0), np.float32)

    def close(self) -> None:
        del self.weights, self._program, self._team, self._apart, self._spare_slots

    def _piece_rows(self, length: int) -> float:
        """How many rows of an input of this length make one piece of work in a stage."""
        return _PIECE_PRODUCTS * self._team.size / (self._stage_weights + 2 * length * self._attention_width + 1)

    def _pass_rows(self, length: int) -> int:
        return min(max(int(self._piece_rows(length)), _FEWEST_PASS_ROWS), MOST_ROWS)

    def _groups(self, lengths: Sequence[int]) -> Iterator[list[int]]:
        """Inputs that fill one pass, or a single one that takes more."""
        group: list[int] = []
        room = self._pass_rows(0)
        for length in filter(None, lengths):
            if group and length > room:
                yield group
                group, room = [], self._pass_rows(0)
            group.append(length)
            room -= length
        if group:
            yield group

    def _encode_group(self, hidden: Floats, positions: Floats, lengths: list[int], firsts_only: bool) -> Iterator[None]:
        passes = [*_passes(hidden, positions, lengths, self._pass_rows(lengths[0] if len(lengths) == 1 else 0))]
        *stages, last_stage = self._program.stages
        stages += [] if firsts_only else [last_stage]
        # A single pass needs no others' keys, so one call takes as many stages as make a piece of work.
        count = max(int(self._piece_rows(max(lengths)) / len(hidden)), 1) if len(passes) == 1 else 1
        joined = (np.concatenate(stages[first : first + count]) for first in range(0, len(stages), count))
        with self._slots(len(hidden)) as slots:
            for stage, own in itertools.product(joined, passes):
                self._run_stage(stage, own, slots, len(hidden))
                yield
            self._load(None)
            if firsts_only:
                starts = np.cumsum(lengths) - lengths
                runs = [
                    (row, 1, 0, start, length) for row, (start, length) in enumerate(zip(starts, lengths, strict=True))
                ]
                firsts = _Pass(hidden[starts], positions[starts], np.array(runs, np.int64))
                self._run_stage(last_stage, firsts, slots, len(hidden))
                self._load(None)
                hidden[starts] = firsts.hidden

    @contextlib.contextmanager
    def _slots(self, count: int) -> Iterator[Floats]:
        """Those of a few passes are kept for the next inputs, since new memory is slow to touch."""
        is_kept = count <= _KEPT_SLOTS
        size = (max(count, _KEPT_SLOTS) + LANES) * self._program.slot_size  # Tiles read past the last slot.
        slots = self._spare_slots.pop() if is_kept and self._spare_slots else aligned_zeros(1, size)
        yield slots
        if is_kept:
            self._spare_slots[:] = [slots]

    def _run_stage(self, stage: Words, own: _Pass, slots: Floats, num_slots: int) -> None:
        self._load(own)
        runs = {"runs": address(own.runs), "num_runs": len(own.runs)}
        self._run(stage, len(own.hidden), num_places=num_slots, cache=address(slots), **runs)

    def _load(self, new: _Pass | None) -> None:
        """Bring a pass's rows into the program, after giving the last one its own back."""
        if new is (old := self._loaded):
            return
        hidden, size, self._loaded = self._program.hidden, self.description.hidden_size, new
        if old:
            old.hidden[:] = hidden[: len(old.hidden), :size]
        if new:
            hidden[: len(new.hidden), :size], hidden[: len(new.hidden), size:] = new.hidden, 0
            for rope, table in self._program.code.rope_tables.items():
                if rope:
                    rope.fill(table[: len(new.hidden)], new.positions, [False] * len(new.hidden))

    def _apply(self, key: object, write: Callable[[Floats], Floats], x: NDArray[Any], size: int) -> Floats:
        if key not in self._apart:
            self._apart[key] = self._program.apart(x.shape[1], write)
            self._scratch = aligned_zeros(self._team.size, self._program.code.scratch_size)
        (source, words, target), out = self._apart[key], np.empty((len(x), size), np.float32)
        for first in range(0, len(x), MOST_ROWS):
            count = min(MOST_ROWS, len(x) - first)
            source[:count, : x.shape[1]] = x[first : first + count]
            self._run(words, count)
            out[first : first + count] = target[:count, :size]
        return out

    def _run(self, words: Words, num_rows: int, **fields: int) -> None:
        batch = np.array([num_rows, *(fields.get(name, 0) for name in (BATCH.names or ())[1:])], np.int64)
        self._team.run(run, words, batch, self._scratch)


def _passes(hidden: Floats, positions: Floats, lengths: list[int], most_rows: int) -> Iterator[_Pass]:
    """The fewest even parts, each with its INPUT_RUNs."""
    size = round_up(-(-len(hidden) // -(-len(hidden) // most_rows)), LANES)
    starts = [*itertools.accumulate(lengths, initial=0)]
    for first in range(0, len(hidden), size):
        runs = [
            (row - first, min(ROWS_PER_TASK, end - row), row - start, start, length)
            for start, length in zip(starts, lengths, strict=False)
            for end in [min(start + length, first + size)]
            for row in range(max(start, first), end, ROWS_PER_TASK)
        ]
        yield _Pass(hidden[first : first + size], positions[first : first + size], np.array(runs, np.int64))
