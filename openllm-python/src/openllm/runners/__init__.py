"""Runners compute one step of a model: fused (CPU), paged (any transformers decoder) or plain (the rest)."""
