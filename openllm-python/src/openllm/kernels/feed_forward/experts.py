"""A mixture of experts. A step's rows are grouped by expert, so each chosen expert is read once, and no other is.

A pick is one row's choice of one expert, numbered `row * top_k + rank`. Its slot is its place once sorted by expert.
"""

import numpy as np

from openllm.kernels.feed_forward.dense import ACTIVATION, gate_row
from openllm.kernels.jit import call, kernel
from openllm.kernels.matrix import MATRIX, WIDEST_GROUP, MatrixRecord
from openllm.kernels.memory import load, store
from openllm.kernels.pointers import Pointer, pointer, record_at
from openllm.kernels.products import REPLACE, block_rows, panel_start
from openllm.kernels.program import ADDRESS, FLOAT, INT, ROWS, Record, operation, record_type, row_of
from openllm.kernels.team import Seat, share
from openllm.kernels.tiles import LANES, fma, zeros

PICK = record_type(expert=INT, slot=INT, weight=FLOAT)
GROUP = record_type(expert=INT, first=INT, count=INT)
"""A run of slots that one expert computes together."""


@operation(
    x=ROWS,
    scores=ROWS,
    out=ROWS,
    num_experts=INT,
    top_k=INT,
    renormalizes=INT,
    is_sigmoid=INT,
    biases=ADDRESS,  # If any, they count for the choice and not for the weights.
    num_sets=INT,  # Experts are chosen from the `top_sets` of these equal parts whose two best are highest.
    top_sets=INT,
    epsilon=FLOAT,
    scales=ADDRESS,  # A factor for each expert.
    gate_up=ADDRESS,  # A MATRIX for each expert.
    up=ADDRESS,  # If any, the ups have matrices of their own, and the first are only the gates.
    down=ADDRESS,
    activation=ACTIVATION,
    inner_size=INT,  # These three are whole panels.
    up_column=INT,  # 0 if the gate is the up too.
    hidden_size=INT,
    picks=ADDRESS,
    groups=ADDRESS,
    counts=ADDRESS,  # A word for each expert, and then the number of groups.
    inputs=ROWS,  # By slot, for either product.
    outputs=ROWS,
)
def mix_experts(seat: Seat, op: Record, batch: Record, scratch: Pointer) -> None:
    num_picks = batch.num_rows * op.top_k
    for row in share(seat, batch.num_rows):
        _choose(op, row, scratch)
    for _ in share(seat, 1):
        _sort(op, num_picks)
    for column in range(0, op.inner_size * (2 if op.up else 1), op.inner_size):
        matrices, width = op.up if column else op.gate_up, op.inner_size + (0 if op.up else op.up_column)
        for row in share(seat, batch.num_rows):
            _hand_out(op, row, matrices, scratch)
        _multiply(seat, op, matrices, column, width // LANES, num_picks)
    for index in share(seat, num_picks):
        pick = record_at(op.picks, index, PICK)
        gate = row_of(op.outputs, pick.slot)
        gate_row(op.activation, gate, gate + op.up_column, op.inner_size, scratch)
        for i in range(op.inner_size, op.inner_size + WIDEST_GROUP, LANES):
            store(scratch + i, zeros(1))
        matrix = record_at(op.down, pick.expert, MATRIX)
        _prepare(matrix, scratch, row_of(op.inputs, pick.slot), scratch + (op.inner_size + WIDEST_GROUP))
    _multiply(seat, op, op.down, np.int64(0), op.hidden_size // LANES, num_picks)
    for row in share(seat, batch.num_rows):
        _combine(op, row)


@kernel
def _choose(op: Record, row: int, odds: Pointer) -> None:
    """Pick the experts with the highest scores, and weigh them by a softmax or by sigmoids."""
    scores, first, ranks = row_of(op.scores, row), row * op.top_k, odds + op.num_experts
    peak, total, chosen_total = scores[0], 0.0, 0.0
    for expert in range(op.num_experts):
        peak = max(peak, scores[expert])
    for expert in range(op.num_experts):
        odds[expert] = 1 / (1 + np.exp(-scores[expert])) if op.is_sigmoid else np.exp(scores[expert] - peak)
        ranks[expert] = odds[expert] + (pointer(op.biases, np.float32)[expert] if op.biases else np.float32(0))
        total += ranks[expert]
    if op.top_sets < op.num_sets:
        _rule_out_sets(op, ranks, ranks + op.num_experts)
    for index in range(first, first + op.top_k):
        best = _take_best(ranks, op.num_experts)
        pick = record_at(op.picks, index, PICK)
        pick.expert, pick.weight = best, odds[best]
        chosen_total += odds[best]
    divisor = chosen_total + op.epsilon if op.renormalizes else 1.0 if op.is_sigmoid else total
    divisor += 0 * total  # A NaN among the scores that were not chosen must not go unseen.
    for index in range(first, first + op.top_k):
        pick = record_at(op.picks, index, PICK)
        pick.weight *= pointer(op.scales, np.float32)[pick.expert] / divisor


@kernel
def _take_best(ranks: Pointer, count: int) -> int:
    best = 0
    for index in range(count):
        if ranks[index] > ranks[best]:
            best = index
    ranks[best] = -np.inf
    return best


@kernel
def _rule_out_sets(op: Record, ranks: Pointer, set_ranks: Pointer) -> None:
    size = op.num_experts // op.num_sets
    for index in range(op.num_sets):
        best = second = np.float32(-np.inf)
        for expert in range(index * size, (index + 1) * size):
            best, second = max(best, ranks[expert]), max(second, min(best, ranks[expert]))
        set_ranks[index] = best + second if size > 1 else best
    for _ in range(op.top_sets):
        _take_best(set_ranks, op.num_sets)
    for expert in range(op.num_experts):
        if set_ranks[expert // size] != -np.inf:
            ranks[expert] = -np.inf


@kernel
def _sort(op: Record, num_picks: int) -> None:
    counts, most = pointer(op.counts, np.int64), block_rows(op.inputs.stride)
    for expert in range(op.num_experts):
        counts[expert] = 0
    for index in range(num_picks):
        counts[record_at(op.picks, index, PICK).expert] += 1
    start = num_groups = 0
    for expert in range(op.num_experts):
        end = start + counts[expert]
        counts[expert] = start  # From here on, its next free slot.
        while start < end:
            group = record_at(op.groups, num_groups, GROUP)
            group.expert, group.first, group.count = expert, start, most if end - start > most * 3 // 2 else end - start
            start, num_groups = start + group.count, num_groups + 1
    counts[op.num_experts] = num_groups
    for index in range(num_picks):
        pick = record_at(op.picks, index, PICK)
        pick.slot = counts[pick.expert]
        counts[pick.expert] += 1


@kernel
def _prepare(matrix: MatrixRecord, row: Pointer, out: Pointer, spare: Pointer) -> None:
    if matrix.prepare:
        call(matrix.prepare, (matrix, row, out, spare))
    else:
        for i in range(0, matrix.depth, LANES):
            store(out + i, load(row + i))


@kernel
def _hand_out(op: Record, row: int, matrices: int, spare: Pointer) -> None:
    """Put a row in the slots of its picks. It is rounded once for all the experts that take it alike."""
    first = record_at(op.picks, row * op.top_k, PICK)
    model, rounded = record_at(matrices, first.expert, MATRIX), row_of(op.inputs, first.slot)
    for rank in range(op.top_k):
        pick = record_at(op.picks, row * op.top_k + rank, PICK)
        matrix, out = record_at(matrices, pick.expert, MATRIX), row_of(op.inputs, pick.slot)
        if rank and (matrix.prepare, matrix.order, matrix.words) == (model.prepare, model.order, model.words):
            for i in range(0, matrix.words, LANES):
                store(out + i, load(rounded + i))
        else:
            _prepare(matrix, row_of(op.x, row), out, spare)


@kernel
def _multiply(seat: Seat, op: Record, matrices: int, column: int | np.int64, num_panels: int, num_picks: int) -> None:
    # The number of tasks may not depend on the routing, so each takes its share of the panels there are.
    num_tasks = min(num_picks, op.num_experts) * num_panels
    for task in share(seat, num_tasks):
        num_groups = pointer(op.counts, np.int64)[op.num_experts]
        total = num_groups * num_panels
        for unit in range(task * total // num_tasks, (task + 1) * total // num_tasks):
            index, panel = divmod(unit, num_panels)
            group = record_at(op.groups, index, GROUP)
            matrix = record_at(matrices, group.expert, MATRIX)
            ahead = panel_start(matrix, panel + 1)
            if panel + 1 == num_panels and index + 1 < num_groups:
                ahead = pointer(
                    record_at(matrices, record_at(op.groups, index + 1, GROUP).expert, MATRIX).panels, np.uint8
                )
            x = row_of(op.inputs, group.first), op.inputs.stride
            out = row_of(op.outputs, group.first) + column, op.outputs.stride
            call(matrix.multiply, (matrix, panel, x, group.count, out, REPLACE, ahead))


@kernel
def _combine(op: Record, row: int) -> None:
    """The picks are added in the order of their ranks, so the sum does not depend on the batch."""
    out = row_of(op.out, row)
    for rank in range(op.top_k):
        pick = record_at(op.picks, row * op.top_k + rank, PICK)
        result, weight = row_of(op.outputs, pick.slot), np.float32(pick.weight)
        for i in range(0, op.hidden_size, LANES):
            store(out + i, fma(load(result + i), weight, load(out + i) if rank else zeros(1)))
