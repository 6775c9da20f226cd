"""What a family's file says of its GGUF files."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import attrs

from openllm.models.gguf.configs import llama_config
from openllm.models.gguf.metadata import Metadata

StoredName: TypeAlias = str | Sequence[tuple[str, ...]]
"""A name, or a list of the ways in which it may be stored. Each way is some modules that lie one below the other."""

USUAL_NAMES: Mapping[str, StoredName] = {
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "lm_head": "output",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    **{f"self_attn.{letter}_proj": f"attn_{letter}" for letter in "qkv"},
    **{f"self_attn.{letter}_norm": f"attn_{letter}_norm" for letter in "qk"},
    "self_attn.o_proj": "attn_output",
    "mlp.router": "ffn_gate_inp",
    **{f"mlp.{name}_proj": f"ffn_{name}" for name in ("gate", "up", "down")},
    **{f"mlp.experts.{{}}.{name}_proj": f"ffn_{name}_exps" for name in ("gate", "up", "down")},
}
USUAL_MERGES: Mapping[str, tuple[str, ...]] = {
    "attn_qkv": ("attn_q", "attn_k", "attn_v"),
    "ffn_gate_up_exps": ("ffn_gate_exps", "ffn_up_exps"),
}


@attrs.frozen(kw_only=True)
class GgufForm:
    """Gains that are stored less one, rates of decay and stacked experts need no word here: the description tells."""

    architectures: tuple[str, ...]
    """Values of `general.architecture`."""
    applies: Callable[[Metadata], bool] = lambda metadata: True
    """For an architecture that several families share."""
    config: Callable[[Metadata], Mapping[str, Any]] = llama_config
    """In transformers' fields. A key that this does not read, or pass over by name, leaves the file to llama.cpp."""
    names: Mapping[str, StoredName] = {}
    """Beside the usual ones: the file's name for a module or a tensor of the description, each without its layer.

    One that begins with `/` lies outside the layers. For `Integers` it is a key.
    """
    merges: Mapping[str, tuple[str, ...]] = {}
    """Beside the usual ones: a module that a file may have in place of several, which lie one below the other in it."""
    pairs_neighbours: bool = False
    """Whether the rows of queries and keys are stored for a RoPE that turns neighbours, and not a head's two halves."""
    tiles_value_heads: bool = False
    """Whether a delta net's value heads take the key heads by turns, and not in runs."""
    may_be_multimodal: bool = False
    """Whether an adapter for it may have been trained on a larger model, with a vision tower."""
