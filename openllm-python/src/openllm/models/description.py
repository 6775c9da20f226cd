"""A decoder or an encoder as data: all that the fused runner needs to know of a model."""

import math
from collections.abc import Iterator
from typing import NamedTuple, TypeAlias, TypeVar

import attrs

from openllm.models.rope import Rope
from openllm.weights.naming import Naming

EMBEDDING, HEAD, LAYER_EMBEDDING = "model.embed_tokens", "lm_head", "model.embed_tokens_per_layer"

BOUNDS = "input_min", "input_max", "output_min", "output_max"


class Vector(NamedTuple):
    """A tensor of one axis, such as a norm's gain, as `(stored + offset) * factor`."""

    tensor: str
    size: int
    offset: float = 0.0
    factor: float = 1.0


class LayerNorm(NamedTuple):
    """It takes the mean away first, which an RMS norm does not."""

    gain: Vector
    bias: Vector | None = None


Norm: TypeAlias = Vector | LayerNorm
"""A bare gain stands for an RMS norm."""


class Array(NamedTuple):
    """A tensor of floats that is kept as it is stored, such as a table of positions."""

    tensor: str
    shape: tuple[int, ...]


class Integers(NamedTuple):
    tensor: str
    size: int


class Part(NamedTuple):
    """Some rows of a linear module."""

    module: str
    rows: range


class Product(NamedTuple):
    """Linear modules that read one input, and are stacked into one matrix."""

    depth: int
    parts: tuple[Part, ...]
    num_experts: int = 0
    """If there is one for each expert, its number stands for `{}` in the modules' names."""
    may_quantize: bool = True
    is_clamped: bool = False
    """In an encoder: each module holds its inputs and outputs within `BOUNDS`, which are tensors of one number."""

    @property
    def num_weights(self) -> int:
        return self.depth * sum(len(part.rows) for part in self.parts)

    def copies(self) -> Iterator["Product"]:
        """Each expert's, or else itself."""
        for expert in range(self.num_experts or 1):
            parts = tuple(Part(module.format(expert), rows) for module, rows in self.parts)
            yield self._replace(parts=parts, num_experts=0)


class Activation(NamedTuple):
    """`gate * sigmoid(slope * gate + cubic * gate**3) * (up + up_offset)`, after both are clamped by `limit`."""

    slope: float = 1.0
    cubic: float = 0.0
    limit: float = math.inf
    up_offset: float = 0.0
    is_relu: bool = False
    """Then it is `relu(gate) * up`."""
    is_erf: bool = False
    """Then it is `gelu(gate) * up`, with the exact GELU."""
    is_gated: bool = True
    """Otherwise `up` is 1."""


class Convolution(NamedTuple):
    """Causal, and of each channel by itself."""

    module: str | None
    """None for the mean."""
    num_channels: int
    size: int
    dilation: int = 1
    is_activated: bool = True
    """By SiLU."""


class Indexer(NamedTuple):
    """Scores each complete group of tokens by the mean of its keys. Attention sees the best, and the unfinished one."""

    num_heads: int
    budget: int
    """In tokens."""
    projection: Product
    """The queries, and the one key."""
    pooling: Convolution
    query_norm: Vector
    key_norm: Vector


class DistanceBiases(NamedTuple):
    """In an encoder: what each head adds to a score, by how far the key lies after the query."""

    table: Array
    """[bucket, head]"""
    buckets: tuple[int, ...]
    """For each distance from -n to n. Greater distances have the outermost."""


class Attention(NamedTuple):
    num_heads: int
    num_kv_heads: int
    head_size: int
    qkv: Product
    """Without a part for the values they are the keys, and without one for the keys they are `source`'s."""
    out: Product
    scale: float
    rope: Rope | None
    window: int | None = None
    """A token sees those that are fewer than this many places before it. In an encoder, also those after it."""
    query_norm: Vector | None = None
    key_norm: Vector | None = None
    normalizes_values: bool = False
    score_cap: float = 0.0
    sinks: Vector | None = None
    source: int | None = None
    """The earlier layer whose keys and values it reads, if it has none of its own."""
    has_query_gates: bool = False
    """Whether each head's query is followed by a gate for each channel of its output. Gates go through a sigmoid."""
    head_gates: Product | None = None
    indexer: Indexer | None = None
    distance_biases: DistanceBiases | None = None

    @property
    def group_size(self) -> int:
        return self.num_heads // self.num_kv_heads


class ShortConvolution(NamedTuple):
    projection: Product
    """A factor before the convolution, a factor after it, and what it is of."""
    convolution: Convolution
    out: Product


class Recurrence(NamedTuple):
    """What a delta net and Mamba-2 share: heads whose state is a matrix of [key, value] that decays with each token."""

    num_heads: int
    num_key_heads: int
    key_size: int
    value_size: int
    projection: Product
    """The gates of the output, and the channels from which the convolution makes queries, keys and values."""
    convolution: Convolution
    steps: Product
    """A token's decay is `exp(-exp(log_rate) * softplus(step + step_bias))`. A delta net's shares follow the steps."""
    step_biases: Vector
    log_rates: Vector
    norm: Vector
    out: Product


class DeltaNet(NamedTuple):
    recurrence: Recurrence
    has_sigmoid_gate: bool = False
    """Or else SiLU."""


class Mamba(NamedTuple):
    recurrence: Recurrence
    skips: Vector
    step_limits: tuple[float, float]


class Dense(NamedTuple):
    gate_up: Product
    """With one part, that is both."""
    down: Product
    activation: Activation


class SigmoidRouting(NamedTuple):
    """Weighs each expert by the sigmoid of its score, and not by a softmax."""

    biases: Vector | None = None
    """They count for the choice alone."""
    scale: float = 1.0
    epsilon: float = 0.0
    num_groups: int = 1
    top_groups: int = 1
    """Experts are chosen from this many of the groups: those whose two best are highest."""


class Experts(NamedTuple):
    """Each token goes to the `top_k` experts that the router scores highest, weighted by a softmax of the scores."""

    router: Product
    each: Dense
    top_k: int
    renormalizes: bool = True
    """Whether the softmax is over the chosen experts alone."""
    router_norm: Vector | None = None
    """The router reads the residual stream through this, and not the block's input."""
    scales: Vector | None = None
    sigmoid: SigmoidRouting | None = None
    latent: tuple[Product, Product] | None = None
    """Into and out of a narrower space in which the experts work."""


class LayerEmbedding(NamedTuple):
    """Gates the token's embedding for this layer, which is the mix of a table's and a projection of its first one."""

    gate: Product
    down: Product
    activation: Activation
    projection: Product
    projection_norm: Vector


class NgramEmbedding(NamedTuple):
    """Each head hashes the last two or more tokens to a row of its part of a table. It adds to all streams."""

    table: str
    multipliers: Integers
    sizes: Integers
    offsets: Integers
    end_id: int
    projection: Product
    """A key for each stream, and the value."""
    key_norm: Vector
    convolution_norm: Vector
    convolution: Convolution


class Streams(NamedTuple):
    """How a block reads a mix of several residual streams, and how much of its output it feeds to each."""

    down: Product
    up: Product
    feed: Product | None


class Parallel(NamedTuple):
    """The sum of blocks that all read its input."""

    blocks: tuple["Block", ...]


Body: TypeAlias = (
    Attention | ShortConvolution | DeltaNet | Mamba | Dense | Experts | LayerEmbedding | NgramEmbedding | Parallel
)


class Block(NamedTuple):
    """Adds `scale * post_norm(body(norm(x)))` to the residual stream `x`."""

    norm: Norm | None
    body: Body
    post_norm: Norm | None = None
    scale: float = 1.0
    gate: Product | None = None
    """The sigmoid of its one output is a further scale."""
    streams: Streams | None = None
    sum_norm: Norm | None = None
    """The residual stream itself then goes through this, as in BERT."""


class Layer(NamedTuple):
    blocks: tuple[Block, ...]
    scalar: Vector | None = None
    """One number, by which the residual stream is multiplied at the end."""


Node = TypeVar("Node")


@attrs.frozen(kw_only=True, eq=False)
class Stack:
    """What decoders and encoders share: layers that add to a residual stream."""

    hidden_size: int
    epsilon: float
    layers: tuple[Layer, ...]
    naming: Naming
    unused: tuple[str, ...] = ()
    """Modules that a checkpoint may hold, and that take no part."""

    def find(self, kind: type[Node]) -> list[Node]:
        """All the pieces of one kind, in the order of the layers."""
        return [node for node in _walk(attrs.astuple(self, recurse=False)) if isinstance(node, kind)]

    def linear_shapes(self) -> dict[str, tuple[int, int]]:
        """(outputs, inputs) of the linear modules, by name. Experts are left out."""
        products = (product for product in self.find(Product) if not product.num_experts)
        return {part.module: (part.rows.stop, product.depth) for product in products for part in product.parts}

    def tensor_shapes(self) -> Iterator[tuple[str, tuple[int, ...]]]:
        """All that a checkpoint must hold, but for a decoder's embedding, head and tables of n-grams."""
        yield from ((f"{module}.weight", shape) for module, shape in self.linear_shapes().items())
        yield from ((vector.tensor, (vector.size,)) for vector in self.find(Vector))
        yield from ((each.tensor, (each.size,)) for each in self.find(Integers))
        yield from self.find(Array)
        filters = (each for each in self.find(Convolution) if each.module)
        yield from ((f"{each.module}.weight", (each.num_channels, 1, each.size)) for each in filters)
        for product in (copy for each in self.find(Product) if each.num_experts for copy in each.copies()):
            yield from ((f"{module}.weight", (len(rows), product.depth)) for module, rows in product.parts)
        clamped = (part for product in self.find(Product) if product.is_clamped for part in product.parts)
        yield from ((f"{part.module}.{bound}", ()) for part in clamped for bound in BOUNDS)

    def num_active_weights(self) -> int:
        """Those of the layers that one token is multiplied by."""
        chosen = sum(
            mix.top_k * (mix.each.gate_up.num_weights + mix.each.down.num_weights) for mix in self.find(Experts)
        )
        return chosen + sum(product.num_weights for product in self.find(Product) if not product.num_experts)


@attrs.frozen(kw_only=True, eq=False)
class Architecture(Stack):
    """A decoder."""

    vocab_size: int
    context_length: int
    is_tied: bool
    has_head: bool = True
    """Without one, as in a model that embeds, a step gives the last hidden states in place of logits."""
    final_norm: Vector
    num_streams: int = 1
    final_streams: Streams | None = None
    embedding_scale: float = 1.0
    layer_embedding_size: int = 0
    logit_scale: float = 1.0
    logit_cap: float = 0.0

    def tensor_shapes(self) -> Iterator[tuple[str, tuple[int, ...]]]:
        yield from super().tensor_shapes()
        if self.layer_embedding_size:
            yield f"{LAYER_EMBEDDING}.weight", (self.vocab_size, len(self.layers) * self.layer_embedding_size)


@attrs.frozen(kw_only=True, eq=False)
class Encoder(Stack):
    """Its blocks are attention, in which each token sees all of its own input, and dense blocks."""

    first_norm: Norm | None = None
    final_norm: Norm | None = None
    others: tuple[object, ...] = ()
    """The products, norms and arrays that are used before and after the layers. They are packed with those."""


def _walk(node: object) -> Iterator[object]:
    yield node
    for child in node if isinstance(node, tuple) else ():
        yield from _walk(child)
