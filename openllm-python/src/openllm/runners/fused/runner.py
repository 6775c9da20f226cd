"""Runs a model's program on a step's chunks."""

import contextlib
import inspect
import mmap
import platform
import sys
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

import attrs
import numba
import numpy as np
from numpy.typing import NDArray

from openllm.kernels.code_cache import SOURCE_DIGEST
from openllm.kernels.matrix import address, aligned_zeros, round_up
from openllm.kernels.mixers.attention import ROWS_PER_TASK
from openllm.kernels.processor import CPU_FEATURES
from openllm.kernels.program import run
from openllm.kernels.team import team_of
from openllm.kernels.tiles import LANES
from openllm.models.description import Architecture, Attention
from openllm.runners.fused.builder import ADAPTED_ROWS_PER_TASK, MOST_ROWS
from openllm.runners.fused.cache import CachePlan
from openllm.runners.fused.images import FusedImageReader, Pieces
from openllm.runners.fused.program import Program
from openllm.runners.fused.tower import Tower
from openllm.runners.layout import Layout
from openllm.runners.step import BLOCK_SIZE, CacheNeeds, Chunk, lone_chunk
from openllm.weights.adapters import Adapter
from openllm.weights.packed_file import PackedFile

_PIECE_PRODUCTS = 1e10
"""Multiplications in a piece of work, for each thread: about a fifth of a second."""
_MOST_PIECE_LOGITS = 128


class FusedRunner:
    def __init__(
        self,
        architecture: Architecture,
        file: PackedFile,
        adapters: list[Adapter],
        cache: CachePlan,
        num_threads: int,
        tower: Tower | None = None,
        tower_adapters: Collection[str] = (),
    ) -> None:
        mixers = architecture.find(Attention)
        switches = [mixer.rope.original_length for mixer in mixers if mixer.rope and mixer.rope.long_frequencies]
        self.vocab_size = architecture.vocab_size
        self.context_length = architecture.context_length
        self.block_bytes = cache.block_bytes
        self.weights = file
        self.image_reader = FusedImageReader(tower, self.run_by_layers, tower_adapters) if tower else None
        self._tower = tower
        self._architecture = architecture
        self._plan = cache
        self._program = program = Program(architecture, file, adapters, cache, tower.vision if tower else None)
        switch = min(switches, default=None)
        self.cache_needs = CacheNeeds(cache.windows, switch, program.num_state_blocks, program.num_recent_blocks)
        self._adapter_indices = {adapter.name: index for index, adapter in enumerate(adapters)}
        self._team = team_of(num_threads)
        self._scratch = aligned_zeros(num_threads, self._program.scratch_size)
        self._run_length = max(1, ROWS_PER_TASK // max((mixer.group_size for mixer in mixers), default=1))
        self._make_logits(1)
        # One step now brings the weights into memory.
        chunk, num_blocks = lone_chunk(self.cache_needs, [0], 1)
        self.allocate(num_blocks)
        self.run([chunk])

    def is_paged(self, adapter: str | None) -> bool:
        return True

    def allocate(self, num_blocks: int) -> None:
        memory = mmap.mmap(-1, (num_blocks + 1) * self.block_bytes, access=mmap.ACCESS_COPY)
        if sys.platform == "linux":
            with contextlib.suppress(OSError):
                memory.madvise(mmap.MADV_HUGEPAGE)
        self.memory = np.frombuffer(memory, np.uint8).reshape(num_blocks + 1, self.block_bytes)
        """The blocks, and one of zeros that stands for each block of the state before the first token."""

    def matrix_bytes(self) -> int:
        return self.weights.matrix_bytes() + (self._tower.matrix_bytes() if self._tower else 0)

    def identity(self) -> bytes:
        """All that decides what a block holds for given tokens and images, but for their adapter."""
        code = (
            SOURCE_DIGEST,
            _own_source(),
            sorted(CPU_FEATURES),
            numba.__version__,
            np.__version__,
            platform.libc_ver(),
        )
        sight = self._tower.identity() if self._tower else None
        return repr((self.weights.digest(), attrs.astuple(self._architecture), self._plan, code, sight)).encode()

    def run(self, chunks: Sequence[Chunk]) -> NDArray[np.float32]:
        first, *others = _passes(chunks)
        logits = self._run_pass(first)
        if others:
            logits = np.concatenate([logits.copy(), *(self._run_pass(other).copy() for other in others)])
        return self._scaled(logits)

    def run_by_layers(self, chunk: Chunk) -> Pieces:
        """For a chunk in which tokens see later ones: all its rows go through a layer before any goes on.

        Other steps may run after each piece, so what a stage hands to the next is kept outside the program's buffers.
        """
        program, architecture, stages = self._program, self._architecture, self._program.stages()
        layer_rows = self._affordable_rows(architecture.num_active_weights() / len(architecture.layers))
        head_rows = min(layer_rows, self._affordable_rows(self.vocab_size * architecture.hidden_size))
        self._clear_new_blocks([chunk])
        kept: list[NDArray[np.float32]] = []
        for stage in stages:
            if stage.words.start >= program.cut or stage is stages[-1]:
                if not chunk.num_logits:
                    break
                num_unwanted = len(chunk.token_ids) - chunk.num_logits
                chunk, kept = cut_chunk(chunk, num_unwanted)[1], [each[num_unwanted:] for each in kept]
            given, kept = kept, [np.empty((len(chunk.token_ids), each.shape[1]), np.float32) for each in stage.outputs]
            for (piece,) in _passes([chunk], layer_rows if kept else min(head_rows, _MOST_PIECE_LOGITS)):
                layout, count = Layout([piece]), len(piece.token_ids)
                rows = slice(piece.start - chunk.start, piece.start - chunk.start + count)
                if not given:
                    program.embed(layout)
                if not kept and len(self._logits) < count:
                    self._make_logits(count)
                for buffer, saved in zip(stage.inputs, given, strict=True):
                    buffer[:count] = saved[rows]
                self._execute(self._code[stage.words], layout)
                for buffer, saved in zip(stage.outputs, kept, strict=True):
                    saved[rows] = buffer[:count]
                logits = None if kept else self._scaled(self._logits[:count, : self.vocab_size])
                if logits is not None and rows.stop == len(chunk.token_ids):
                    return logits
                yield logits
        return np.empty((0, self.vocab_size), np.float32)

    def release(self, sequence_id: int) -> None:
        """A sequence has no state here but its blocks."""

    def close(self) -> None:
        if self._tower:
            self._tower.close()
        self.image_reader = None
        del self.weights, self._program, self._team, self.memory, self._logits

    def _affordable_rows(self, num_weights: float) -> int:
        return min(max(int(_PIECE_PRODUCTS * self._team.size / num_weights), LANES), MOST_ROWS)

    def _scaled(self, logits: NDArray[np.float32]) -> NDArray[np.float32]:
        if self._architecture.logit_scale != 1:
            logits *= self._architecture.logit_scale
        if cap := self._architecture.logit_cap:
            logits /= cap  # In place: the rows of a scored prompt may take over 100 MB.
            np.multiply(np.tanh(logits, out=logits), cap, out=logits)
        return logits

    def _make_logits(self, num_rows: int) -> None:
        if not self._architecture.has_head:
            self._logits, self._code = self._program.last, self._program.code
            return
        self._logits = np.empty((num_rows, round_up(self.vocab_size, LANES)), np.float32)
        self._code = np.concatenate([self._program.code, self._program.head(self._logits)])

    def _run_pass(self, chunks: Sequence[Chunk]) -> NDArray[np.float32]:
        program, layout = self._program, Layout(chunks)
        num_wanted = len(layout.logit_rows)
        if len(self._logits) < num_wanted:
            self._make_logits(num_wanted)
        if len(self.cache_needs.windows) > 1 or chunks[0].state:
            self._clear_new_blocks(chunks)
        program.embed(layout)
        code = self._code
        if num_wanted < len(layout.token_ids):
            self._execute(code[: program.cut], layout)
            for buffer in program.buffers if num_wanted else ():
                buffer[:num_wanted] = buffer[sorted(layout.logit_rows)]
            layout = Layout([cut_chunk(chunk, len(chunk.token_ids) - chunk.num_logits)[1] for chunk in chunks])
            code = code[program.cut :]
        if num_wanted:
            self._execute(code, layout)
        width = self.vocab_size if self._architecture.has_head else self._architecture.hidden_size
        logits = self._logits[:num_wanted, :width]
        return logits[layout.logit_rows] if layout.adapter_rows else logits

    def _clear_new_blocks(self, chunks: Sequence[Chunk]) -> None:
        """Attention multiplies a block's unwritten values by 0, and what another use left there may read as NaN."""
        for chunk in chunks:
            place, num_filled = divmod(chunk.start + len(chunk.token_ids), BLOCK_SIZE)
            if 0 < num_filled <= len(chunk.token_ids):
                for table in (chunk.blocks, *chunk.more_blocks)[: len(self.cache_needs.windows)]:
                    self.memory[table[place]] = 0

    def _execute(self, code: NDArray[np.int64], layout: Layout) -> None:
        tables: list[list[int]] = [[] for _ in self.cache_needs.windows]
        runs: list[int] = []
        is_long: list[bool] = []
        for first, chunk in layout.placed:
            count = len(chunk.token_ids)
            for offset in range(0, count, self._run_length):
                runs += (first + offset, min(self._run_length, count - offset), chunk.start + offset, len(tables[0]))
            for index, table in enumerate(tables):
                table += chunk.more_blocks[index - 1] if index else chunk.blocks
            is_long += [chunk.is_long] * count
        adapted = [
            (first, min(ADAPTED_ROWS_PER_TASK, rows.stop - first), self._adapter_indices[name])
            for name, rows in layout.adapter_rows.items()
            for first in range(rows.start, rows.stop, ADAPTED_ROWS_PER_TASK)
        ]
        arrays = [np.array(values, np.int64) for values in (runs, tables, adapted)]
        states, _state_blocks = self._states(layout)  # The kernels read both, so both must live on.
        batch = (  # The fields of a BATCH.
            len(layout.token_ids),
            *(address(arrays[0]), len(runs) // 4),
            *(address(arrays[1]), len(tables[0])),
            *(address(arrays[2]), len(adapted)),
            *(address(states), len(states)),
            *(address(self.memory), self.block_bytes),
        )
        self._program.position(layout, is_long)
        self._team.run(run, code, np.array(batch, np.int64), self._scratch)

    def _states(self, layout: Layout) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """A CHUNK for each sequence, and the array of blocks to which they point."""
        needs, records = self.cache_needs, []
        blocks: list[int] = []
        stateful = layout.placed if needs.state_blocks else ()
        for first, chunk in stateful:
            assert chunk.state
            position, current, *others = chunk.state
            records.append([first, len(chunk.token_ids), chunk.start, position])
            for each in (current or [len(self.memory) - 1] * needs.state_blocks, *others):
                records[-1].append(8 * len(blocks))
                blocks += each
        states, array = np.array(records, np.int64).reshape(-1, 7), np.array(blocks, np.int64)
        states[:, 4:] += address(array)
        return states, array


def _own_source() -> list[bytes]:
    """It decides where things lie in a block, and the families' files how a step's positions are worked out."""
    folders = Path(__file__).parent, Path(inspect.getfile(Architecture)).parent
    return [file.read_bytes() for folder in folders for file in sorted(folder.rglob("*.py"))]


def _passes(chunks: Sequence[Chunk], most_rows: int = MOST_ROWS) -> Iterator[Sequence[Chunk]]:
    """Cut a step into the fewest even parts that the program has room for."""
    total = sum(len(chunk.token_ids) for chunk in chunks)
    size = room = -(-total // -(-total // most_rows))
    taken: list[Chunk] = []
    for chunk in chunks:
        while len(chunk.token_ids) > room:
            head, chunk = cut_chunk(chunk, room)
            yield [*taken, head] if room else taken
            taken, room = [], size
        taken.append(chunk)
        room -= len(chunk.token_ids)
    yield taken


def cut_chunk(chunk: Chunk, at: int) -> tuple[Chunk, Chunk]:
    num_later = min(chunk.num_logits, len(chunk.token_ids) - at)
    later = chunk._replace(token_ids=chunk.token_ids[at:], start=chunk.start + at, num_logits=num_later)
    if chunk.state:
        previous_ids = [*chunk.previous_ids, *chunk.token_ids[:at]][-BLOCK_SIZE:]
        later = later._replace(state=chunk.state.after(later.start), previous_ids=previous_ids)
    return (
        chunk._replace(token_ids=chunk.token_ids[:at], num_logits=chunk.num_logits - num_later),
        later,
    )
