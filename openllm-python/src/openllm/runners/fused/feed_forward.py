"""The instructions of dense blocks and of experts."""

import numpy as np

from openllm.kernels.feed_forward.experts import GROUP, PICK, mix_experts
from openllm.kernels.matrix import WIDEST_GROUP
from openllm.kernels.products import input_words, record_of
from openllm.models.description import Dense, Experts, SigmoidRouting
from openllm.runners.fused.builder import MOST_ROWS, Builder, DecoderBuilder, Floats
from openllm.runners.fused.products import columns_of, matrices_of


def dense(code: Builder, body: Dense, x: Floats) -> Floats:
    """Return what its last product reads."""
    parts = code.project_parts(body.gate_up, x)
    return code.activate(body.activation, parts[0], parts[-1], body.down.depth)


def experts(code: DecoderBuilder, body: Experts, x: Floats, routed: Floats, out: Floats) -> None:
    """The router reads `routed`."""
    count, num_picks, routing = body.each.down.num_experts, MOST_ROWS * body.top_k, body.sigmoid or SigmoidRouting()
    gate_ups, downs = ([[*matrices_of(copy, code.file).values()] for copy in each.copies()] for each in body.each[:2])
    columns, hidden_size = columns_of(body.each.gate_up), columns_of(body.each.down)[-1]
    mixed = code.buffer("mixed", hidden_size) if body.latent else out
    instruction = mix_experts(
        x=code.project(body.latent[0], x, "latent") if body.latent else x,
        scores=code.project(body.router, routed),
        out=mixed,
        num_experts=count,
        top_k=body.top_k,
        renormalizes=body.renormalizes,
        is_sigmoid=body.sigmoid is not None,
        biases=code.array(routing.biases) if routing.biases else None,
        num_sets=routing.num_groups,
        top_sets=routing.top_groups,
        epsilon=routing.epsilon,
        scales=code.array(body.scales) if body.scales else np.full(count, routing.scale, np.float32),
        gate_up=np.array([record_of(own[0]) for own in gate_ups]),
        up=np.array([record_of(own[1]) for own in gate_ups]) if len(gate_ups[0]) > 1 else None,
        down=np.array([record_of(own[0]) for own in downs]),
        activation=body.each.activation,
        inner_size=columns[1],
        up_column=columns[-2],
        hidden_size=hidden_size,
        picks=np.zeros(num_picks, PICK),
        groups=np.zeros(num_picks, GROUP),
        counts=np.zeros(count + 1, np.int64),
        inputs=code.buffer(
            "expert inputs", max(input_words(each) for own in gate_ups + downs for each in own), num_picks
        ),
        outputs=code.buffer("expert outputs", max(columns[-1], hidden_size), num_picks),
    )
    code.emit(instruction, 3 * count + columns[1] + max(columns[1], hidden_size) + 2 * WIDEST_GROUP)
    if body.latent:
        code.project(body.latent[1], mixed, out)
