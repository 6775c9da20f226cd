"""How many bits each matrix is rounded to."""

from collections.abc import Mapping
from typing import TypeAlias

from openllm.kernels.quantize import HEAD_BITS
from openllm.models.description import Architecture, Part, Product

Widths: TypeAlias = Mapping[Part, int]


def share_out_bits(architecture: Architecture, head: Product, bits: int | None) -> Widths:
    """For the parts that may be rounded, each expert's too."""
    if not bits:
        return {}
    copies = (copy for product in architecture.find(Product) if product.may_quantize for copy in product.copies())
    return {part: bits for copy in copies for part in copy.parts} | {head.parts[0]: HEAD_BITS}
