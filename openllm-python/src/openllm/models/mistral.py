"""Mistral: a Llama with a window in every layer."""

from openllm.models.config_values import COUNT
from openllm.models.family import Family

MISTRAL = Family(
    fields={"sliding_window": COUNT},
    defaults={"num_key_value_heads": 8, "sliding_window": 4096},
    slides=lambda config, layer: True,
)
