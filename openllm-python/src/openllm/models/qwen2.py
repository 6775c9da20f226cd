"""Qwen2 and Qwen2.5: a Llama whose later layers may have a window. Its biases show in its tensors."""

from openllm.models.config_values import COUNT, SWITCH
from openllm.models.family import Family

QWEN2 = Family(
    fields={"sliding_window": COUNT, "use_sliding_window": SWITCH, "max_window_layers": COUNT},
    defaults={"num_key_value_heads": 32, "sliding_window": 4096, "max_window_layers": 28},
    slides=lambda config, layer: bool(config.get("use_sliding_window")) and layer >= config["max_window_layers"],
    takes_layer_types=True,
)
