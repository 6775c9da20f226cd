"""How kernels find a sequence's recurrent state.

The state is cut into small pieces, which lie in blocks of the same cache as keys and values. A piece's place is its
offset in those blocks laid end to end, and no piece spans two.
"""

import numpy as np

from openllm.kernels.jit import kernel
from openllm.kernels.pointers import Pointer, pointer
from openllm.kernels.program import ADDRESS, INT, Record, record_type
from openllm.kernels.tiles import LANES

BLOCK_TOKENS = LANES
"""The state moves on by this many tokens at a time."""

CHUNK = record_type(
    first=INT,  # Its first row.
    count=INT,
    position=INT,
    state_position=INT,
    blocks=ADDRESS,  # These three are as in a runner's `State`.
    next_blocks=ADDRESS,
    recent=ADDRESS,
)


@kernel
def piece(batch: Record, blocks: int, places: int, index: int) -> Pointer:
    block, offset = divmod(pointer(places, np.int64)[index], batch.block_bytes)
    return pointer(batch.cache + pointer(blocks, np.int64)[block] * batch.block_bytes + offset, np.float32)
