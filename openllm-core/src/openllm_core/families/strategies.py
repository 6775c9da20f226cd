"""Fine-tuning strategies that families share."""

from typing import Any


def lora(*modules: str) -> dict[str, Any]:
    """A LoRA on the named modules, or on every linear layer but the head."""
    targets = list(modules) or "all-linear"
    return {"adapter_type": "lora", "r": 16, "lora_alpha": 32, "lora_dropout": 0.05, "target_modules": targets}
