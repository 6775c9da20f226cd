"""The usual pieces of a layer, under their usual names. A family's file joins them, and changes what differs."""

import itertools
import math

from openllm.models.config_values import COUNT, MOST_LAYERS, Config, Kind, size_up_to
from openllm.models.description import Activation, Attention, Block, Body, Dense, Experts, Layer, Part, Product, Vector
from openllm.models.rope import Rope
from openllm_core.exceptions import UnsupportedError

_LARGEST_HEAD = 4096
_GELU_SLOPE = 2 * math.sqrt(2 / math.pi)
_TANH_GELU = Activation(_GELU_SLOPE, 0.044715 * _GELU_SLOPE)
_ACTIVATIONS = {
    "silu": Activation(),
    "gelu": Activation(is_erf=True),
    "gelu_new": _TANH_GELU,
    "gelu_pytorch_tanh": _TANH_GELU,
    "quick_gelu": Activation(1.702),
    "relu": Activation(is_relu=True),
}

FULL, SLIDING, LINEAR = "full_attention", "sliding_attention", "linear_attention"
_OLDER_LAYER_TYPES = {"attention": FULL, "mamba": LINEAR, "qwen_sparse_attention": "indexed_attention"}
LAYER_TYPES = Kind(list[str], "a list of strings", is_by_layer=True)
LAYER_NUMBERS = Kind(list[int], f"a list of up to {MOST_LAYERS} layers", lambda at: len(at) <= MOST_LAYERS)
WINDOW_FIELDS = {"sliding_window": COUNT, "layer_types": LAYER_TYPES}
KERNEL_SIZE = size_up_to(64)
NUM_EXPERTS = size_up_to(4096)
EXPERTS_OR_NONE = Kind(int, "a whole number from 0 to 4096", lambda value: 0 <= value <= 4096)
EXPERT_FIELDS = dict.fromkeys(("num_local_experts", "num_experts_per_tok"), NUM_EXPERTS)
ROUTER_TRAINING = frozenset({"output_router_logits", "router_aux_loss_coef", "router_jitter_noise"})


def in_layer(index: int, name: str) -> str:
    return f"model.layers.{index}.{name}"


def norm(config: Config, index: int, name: str, size: int = 0, offset: float = 0.0) -> Vector:
    return Vector(in_layer(index, f"{name}.weight"), size or config["hidden_size"], offset)


def product(index: int, prefix: str, depth: int, joint: str | None = None, **widths: int) -> Product:
    """The modules that `widths` names, or the runs of rows that stand for them in one `joint` module."""
    if joint is None:
        return Product(depth, tuple(Part(in_layer(index, prefix + name), range(size)) for name, size in widths.items()))
    edges = itertools.pairwise(itertools.accumulate(widths.values(), initial=0))
    return Product(depth, tuple(Part(in_layer(index, prefix + joint), range(*pair)) for pair in edges))


def head_size(config: Config) -> int:
    size: int = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
    if not 0 < size <= _LARGEST_HEAD:
        raise config.error(f"a head has {size} dimensions, and should have 1 to {_LARGEST_HEAD}")
    return size


def layer_type(config: Config, index: int, known: tuple[str, ...], otherwise: str) -> str:
    """`otherwise` holds for a config without `layer_types`."""
    kind: str = config["layer_types"][index] if config.get("layer_types") else otherwise
    if (kind := _OLDER_LAYER_TYPES.get(kind, kind)) not in known:
        raise UnsupportedError("it does not know these layer_types")
    return kind


def slides(config: Config, index: int, otherwise: bool) -> bool:
    """Whether a layer has the window."""
    return layer_type(config, index, (FULL, SLIDING), SLIDING if otherwise else FULL) == SLIDING


def attention(
    config: Config, index: int, rope: Rope | None, *, has_window: bool = False, joint: str | None = None
) -> Attention:
    hidden, num_heads, size = config["hidden_size"], config["num_attention_heads"], head_size(config)
    num_kv_heads = config.get("num_key_value_heads") or num_heads
    if num_heads % num_kv_heads:
        raise UnsupportedError(f"{num_heads} heads cannot share {num_kv_heads} KV heads evenly")
    widths = {"q_proj": num_heads * size, "k_proj": num_kv_heads * size, "v_proj": num_kv_heads * size}
    return Attention(
        num_heads,
        num_kv_heads,
        size,
        qkv=product(index, "self_attn.", hidden, joint, **widths),
        out=product(index, "self_attn.", num_heads * size, o_proj=hidden),
        scale=size**-0.5,
        rope=rope,
        window=(has_window and config.get("sliding_window")) or None,
    )


def with_head_norms(config: Config, index: int, mixer: Attention, offset: float = 0.0) -> Attention:
    query_norm, key_norm = (norm(config, index, f"self_attn.{name}_norm", mixer.head_size, offset) for name in "qk")
    return mixer._replace(query_norm=query_norm, key_norm=key_norm)


def activation(name: str) -> Activation:
    if name not in _ACTIVATIONS:
        raise UnsupportedError(f"it does not know the activation {name}")
    return _ACTIVATIONS[name]


def dense(
    config: Config,
    index: int,
    gating: Activation | None = None,
    *,
    width: int = 0,
    prefix: str = "mlp.",
    joint: str | None = None,
) -> Dense:
    hidden, width = config["hidden_size"], width or config["intermediate_size"]
    return Dense(
        product(index, prefix, hidden, joint, gate_proj=width, up_proj=width),
        product(index, prefix, width, down_proj=hidden),
        gating or activation(config["hidden_act"]),
    )


def experts(
    config: Config, index: int, count: int, top_k: int, gating: Activation | None = None, *, width: int = 0
) -> Experts:
    """A family's `Naming` brings its tensors to these names."""
    return routed(config, index, dense(config, index, gating, width=width, prefix="mlp.experts.{}."), count, top_k)


def routed(config: Config, index: int, each: Dense, count: int, top_k: int) -> Experts:
    if not 0 < top_k <= count:
        raise config.error(f"each token takes {top_k} experts, and there are only {count}")
    # Rounding the router would change which experts are chosen, to save next to nothing.
    router = product(index, "mlp.", config["hidden_size"], router=count)._replace(may_quantize=False)
    gate_up, down = (matrix._replace(num_experts=count) for matrix in each[:2])
    return Experts(router, Dense(gate_up, down, each.activation), top_k)


def pre_norm_layer(config: Config, index: int, mixer: Body, feed_forward: Body, scale: float = 1.0) -> Layer:
    first, second = (norm(config, index, name) for name in ("input_layernorm", "post_attention_layernorm"))
    return Layer((Block(first, mixer, scale=scale), Block(second, feed_forward, scale=scale)))
