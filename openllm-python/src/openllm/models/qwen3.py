"""Qwen3: a Qwen2 that normalises each head's queries and keys."""

import attrs

from openllm.models.qwen2 import QWEN2

QWEN3 = attrs.evolve(QWEN2, defaults={**QWEN2.defaults, "head_dim": 128}, has_qk_norm=True)
