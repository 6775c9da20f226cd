"""The decoders' families without their head, as in Qwen3-Embedding. Some attend both ways, as EmbeddingGemma does."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import attrs

from openllm.models.config_values import Kind, typed_values
from openllm.models.description import EMBEDDING, Architecture, Array, Attention, Block, Dense, Layer
from openllm.models.encoders.family import Classifier, TextEncoder
from openllm.models.families import text_config
from openllm.models.reading import read_architecture
from openllm.weights.naming import Naming
from openllm_core.exceptions import UnsupportedError

_HEADS = ("lm_head", "score")


@attrs.frozen
class _WithoutHead(Naming):
    """A model that is saved without a head has no `model.` before its names."""

    def rename(self, name: str) -> str | None:
        if name.startswith(tuple(f"{head}." for head in _HEADS)):
            return name
        renamed = super().rename(name)
        return renamed if renamed is None or renamed.startswith("model.") else super().rename(f"model.{name}")


def read_decoder(stored: Mapping[str, Any], file: Path) -> Architecture | TextEncoder:
    is_gemma = stored.get("model_type") == "gemma3_text" and stored.get("use_bidirectional_attention") is True
    if not is_gemma and stored.get("is_causal") is not False:
        return _without_head(read_architecture(stored, file))
    causal = {**stored, "is_causal": True} | ({"use_bidirectional_attention": False} if is_gemma else {})
    decoder = _without_head(read_architecture(causal, file))
    if decoder.num_streams > 1 or any(layer.scalar for layer in decoder.layers):
        raise UnsupportedError("it cannot attend both ways in such a model")
    return TextEncoder(
        hidden_size=decoder.hidden_size,
        epsilon=decoder.epsilon,
        words=Array(f"{EMBEDDING}.weight", (decoder.vocab_size, decoder.hidden_size)),
        word_scale=decoder.embedding_scale,
        context_length=decoder.context_length,
        layers=tuple(Layer(tuple(_both_ways(each, is_gemma) for each in layer.blocks)) for layer in decoder.layers),
        final_norm=decoder.final_norm,
        naming=decoder.naming,
        unused=decoder.unused,
    )


def decoder_classifier(stored: Mapping[str, Any], file: Path) -> Classifier:
    text = text_config(stored)
    padding_id = typed_values(text, {"pad_token_id": Kind(int, "a whole number")}, file).get("pad_token_id")
    return Classifier("lasttoken", "score", padding_id=padding_id)


def _without_head(decoder: Architecture) -> Architecture:
    naming = _WithoutHead(**attrs.asdict(decoder.naming))
    unused = (*decoder.unused, *_HEADS)
    return attrs.evolve(decoder, has_head=False, logit_scale=1.0, logit_cap=0.0, naming=naming, unused=unused)


def _both_ways(block: Block, is_window_shared: bool) -> Block:
    """A window reaches as far to each side, unless the two sides share it."""
    body = block.body
    is_plain = block == Block(block.norm, body, block.post_norm)
    if is_plain and isinstance(body, Dense):
        return block
    if not (is_plain and isinstance(body, Attention) and _is_plain(body)):
        raise UnsupportedError("it cannot attend both ways in such a model")
    window = body.window and body.window // (2 if is_window_shared else 1) + 1
    return block._replace(body=body._replace(window=window))


def _is_plain(mixer: Attention) -> bool:
    extras = mixer.score_cap, mixer.sinks, mixer.has_query_gates, mixer.head_gates, mixer.indexer
    return not any(extras) and len(mixer.qkv.parts) == 3 and not (mixer.rope and mixer.rope.long_frequencies)
