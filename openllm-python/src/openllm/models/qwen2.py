"""Qwen2 and Qwen2.5: a Llama whose later layers may have a window. Its biases show in its tensors."""

from openllm.models.blocks import WINDOW_FIELDS, attention, dense, head_size, pre_norm_layer, slides
from openllm.models.config_values import COUNT, SWITCH, Config
from openllm.models.description import Attention
from openllm.models.family import Family
from openllm.models.gguf.form import GgufForm
from openllm.models.rope import read_rope


def qwen_attention(config: Config, index: int) -> Attention:
    has_window = slides(config, index, bool(config.get("use_sliding_window")) and index >= config["max_window_layers"])
    return attention(config, index, read_rope(config, head_size(config)), has_window=has_window)


QWEN2 = Family(
    layer=lambda config, index: pre_norm_layer(config, index, qwen_attention(config, index), dense(config, index)),
    fields={**WINDOW_FIELDS, "use_sliding_window": SWITCH, "max_window_layers": COUNT},
    defaults={"num_key_value_heads": 32, "sliding_window": 4096, "max_window_layers": 28},
    gguf=GgufForm(architectures=("qwen2",)),
)
