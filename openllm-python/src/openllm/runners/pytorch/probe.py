"""The trial by which a runner learns, at load, whether a model computes correctly its way."""

import torch
from transformers import PreTrainedModel

from openllm.runners.pytorch.quantized_linear import has_quantized_linears
from openllm_core.engine_config import EngineConfig

PROBE_LENGTH = 17
"""Over fewer keys than a vector of the CPU holds, which is up to 16, torch's attention turns NaN into zeros."""


def probe_tokens(model: PreTrainedModel, count: int, seed: int = 0) -> list[int]:
    """Arbitrary tokens, the same at every load, from the start of the vocabulary but past its special tokens."""
    size = min(model.config.get_text_config().vocab_size, 2000)
    return torch.randint(size // 4, size, (count,), generator=torch.Generator().manual_seed(seed)).tolist()


def is_coarse(model: PreTrainedModel, config: EngineConfig) -> bool:
    """Whether the arithmetic is 16-bit or quantised, so that the shape of a batch visibly moves the logits."""
    is_quantized = config.quantize is not None or getattr(model, "is_quantized", False) or has_quantized_linears(model)
    return is_quantized or model.dtype != torch.float32


def agree(logits: torch.Tensor, expected: torch.Tensor, *, coarse: bool) -> bool:
    """Whether they differ by rounding alone."""
    # A shift of a whole row changes no probability, and some models' rows have a large one.
    actual, wanted = (rows.float() - rows.float().mean(-1, keepdim=True) for rows in (logits, expected))
    return bool((actual - wanted).norm() <= (0.1 if coarse else 0.003) * wanted.norm())
