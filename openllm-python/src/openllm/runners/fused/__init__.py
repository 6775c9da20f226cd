"""The fused runner: a whole step of a decoder as one compiled call, without torch."""

from openllm.runners.fused.load import load_fused

__all__ = ["load_fused"]
