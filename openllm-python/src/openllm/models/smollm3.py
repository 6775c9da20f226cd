"""SmolLM3: a Llama in which some layers have no RoPE, and may have a window instead."""

from openllm.models.config_values import COUNT, SIZE, SWITCH, Kind
from openllm.models.family import Config, Family


def _rotates(config: Config, layer: int) -> bool:
    if flags := config.get("no_rope_layers"):  # Despite its name, it is 1 where a layer has RoPE.
        return bool(flags[layer])
    return bool((layer + 1) % config["no_rope_layer_interval"])


SMOLLM3 = Family(
    fields={
        "sliding_window": COUNT,
        "use_sliding_window": SWITCH,
        "no_rope_layers": Kind(list[bool], "a list of 0s and 1s", is_by_layer=True),
        "no_rope_layer_interval": SIZE,
    },
    defaults={"num_key_value_heads": 4, "rope_theta": 2e6, "tie_word_embeddings": True, "no_rope_layer_interval": 4},
    rotates=_rotates,
    slides=lambda config, layer: bool(config.get("use_sliding_window")) and not _rotates(config, layer),
    takes_layer_types=True,
)
