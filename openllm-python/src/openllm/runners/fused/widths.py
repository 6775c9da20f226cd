"""How many bits `--quantize` rounds each matrix to.

A matrix's rounding error reaches the logits whatever its size, so a further bit buys most in the small ones.
"""

from collections.abc import Iterator

from openllm.kernels.quantize import HEAD_BITS
from openllm.models.description import Attention, Dense, Experts, Part, Product, Stack

INT4_HEAD_BITS = 6


def head_bits(bits: int) -> int:
    return INT4_HEAD_BITS if bits == 4 else HEAD_BITS


def widths_of(stack: Stack, bits: int) -> dict[Part, int]:
    """For the parts of the layers that may be rounded, each expert's too."""
    products = (copy for each in stack.find(Product) if each.may_quantize for copy in each.copies())
    widths = {part: bits for product in products for part in product.parts}
    for part, more in _wider_than_4_bits(stack):
        if part in widths:
            widths[part] = max(widths[part], more)
    return widths


def _wider_than_4_bits(stack: Stack) -> Iterator[tuple[Part, int]]:
    for mixer in stack.find(Attention):
        _, *keys_and_values = mixer.qkv.parts
        if mixer.group_size > 1:
            yield from ((part, 6) for part in keys_and_values)
        else:
            yield from ((part, 5) for part in keys_and_values[-1:])
    for block in stack.find(Dense):
        yield from ((part, 5) for part in block.down.parts if not block.down.num_experts)
    # Every token passes through the rest of a mixture, which is a small share of its weights.
    if stack.find(Experts):
        yield from ((part, 6) for each in stack.find(Product) if not each.num_experts for part in each.parts)
