"""The closed sets of names that settings choose from."""

from typing import Literal

LiteralBackend = Literal["pt", "vllm", "ggml", "ctranslate", "flax", "tf"]
"""The built-in backends. A package may add more."""

LiteralSerialisation = Literal["safetensors", "legacy"]

AdapterType = Literal["lora", "adalora", "ia3", "prefix_tuning", "p_tuning", "prompt_tuning", "adaption_prompt"]
