"""A Mamba-2 mixer, under the names that its tensors have in every family."""

import math
from typing import Any

from openllm.models.blocks import in_layer, norm, product
from openllm.models.config_values import Config, Kind
from openllm.models.description import Convolution, Mamba, Product, Recurrence, Vector
from openllm.models.gguf.metadata import Metadata
from openllm_core.exceptions import UnsupportedError

_INFINITY = {"__float__": "Infinity"}
"""As transformers writes it."""


def _is_limit(value: Any) -> bool:
    return value == _INFINITY or value == math.inf or (isinstance(value, int | float) and 0 <= value < 2**128)


STEP_LIMITS = Kind(list[Any], "two numbers from 0 up", lambda pair: len(pair) == 2 and all(map(_is_limit, pair)))


def mamba_names(prefix: str) -> dict[str, str]:
    """Those that its tensors have in a GGUF file."""
    names = {"in_proj": "ssm_in", "conv1d": "ssm_conv1d", "norm": "ssm_norm", "out_proj": "ssm_out"}
    names |= {"dt_bias": "ssm_dt.bias", "A_log": "ssm_a", "D": "ssm_d"}
    return {prefix + name: stored for name, stored in names.items()}


def inner_share(metadata: Metadata, key: str) -> int:
    """The width of a GGUF file's recurrent mixers, divided by the value of another key."""
    share, rest = divmod(metadata.size("ssm.inner_size"), metadata.size(key))
    if rest:
        raise UnsupportedError(f"its ssm.inner_size is no multiple of its {key}")
    return share


def mamba(
    config: Config,
    index: int,
    prefix: str,
    *,
    num_heads: int,
    head_size: int,
    num_groups: int,
    state_size: int,
    kernel_size: int,
    activation: str,
) -> Mamba:
    if num_heads % num_groups or activation != "silu":
        raise UnsupportedError("its Mamba layers need SiLU, and heads that share the groups evenly")
    hidden, width = config["hidden_size"], num_heads * head_size
    num_channels = width + 2 * num_groups * state_size
    *parts, steps = product(index, prefix, hidden, "in_proj", gates=width, inputs=num_channels, steps=num_heads).parts
    recurrence = Recurrence(
        num_heads,
        num_groups,
        state_size,
        head_size,
        projection=Product(hidden, tuple(parts)),
        convolution=Convolution(in_layer(index, f"{prefix}conv1d"), num_channels, kernel_size),
        steps=Product(hidden, (steps,), may_quantize=False),
        step_biases=Vector(in_layer(index, f"{prefix}dt_bias"), num_heads),
        log_rates=Vector(in_layer(index, f"{prefix}A_log"), num_heads),
        norm=norm(config, index, f"{prefix}norm", width),
        out=product(index, prefix, width, out_proj=hidden),
    )
    least, most = (math.inf if each == _INFINITY else each for each in config.get("time_step_limit", (0, math.inf)))
    return Mamba(recurrence, Vector(in_layer(index, f"{prefix}D"), num_heads), (least, most))
