"""Llama 2 and 3, SmolLM and SmolLM2, and the many models that are published as Llamas."""

from openllm.models.family import Family

LLAMA = Family()
