"""BERT, and the many models that are published as one: MiniLM, e5, BGE, GTE, LaBSE."""

from collections.abc import Callable

from openllm.models.config_values import MOST_LAYERS, NOT_NEGATIVE, SIZE, TEXT, Config, size_up_to
from openllm.models.description import Array, Block, Layer, Part
from openllm.models.encoder_blocks import layer_norm, plain_attention, plain_dense
from openllm.models.encoders.family import Classifier, EncoderFamily, TextEncoder
from openllm.weights.naming import Naming

SIZE_FIELDS = {
    **dict.fromkeys(("vocab_size", "hidden_size", "intermediate_size", "max_position_embeddings"), SIZE),
    "num_attention_heads": SIZE,
    "num_hidden_layers": size_up_to(MOST_LAYERS),
}
BERT_FIELDS = {**SIZE_FIELDS, "hidden_act": TEXT, "layer_norm_eps": NOT_NEGATIVE}
BERT_DEFAULTS = {
    "vocab_size": 30522,
    "hidden_size": 768,
    "intermediate_size": 3072,
    "max_position_embeddings": 512,
    "num_attention_heads": 12,
    "num_hidden_layers": 12,
    "hidden_act": "gelu",
    "layer_norm_eps": 1e-12,
}
DROPOUTS = frozenset({"hidden_dropout_prob", "attention_probs_dropout_prob", "classifier_dropout"})
_ATTENTION = ("self.query", "self.key", "self.value", "output.dense", "output.LayerNorm")
_OLDER_NAMES = {"LayerNorm.gamma": "LayerNorm.weight", "LayerNorm.beta": "LayerNorm.bias"}


def bert_layer(config: Config, index: int, attention_modules: tuple[str, ...] = _ATTENTION) -> Layer:
    hidden, prefix = config["hidden_size"], f"encoder.layer.{index}"
    *qkv, out, norm = (f"{prefix}.attention.{name}" for name in attention_modules)
    mixer = plain_attention(
        config, config["num_attention_heads"], tuple(Part(module, range(hidden)) for module in qkv), out
    )
    dense = plain_dense(config, f"{prefix}.intermediate.dense", f"{prefix}.output.dense")
    norms = layer_norm(norm, hidden), layer_norm(f"{prefix}.output.LayerNorm", hidden)
    return Layer((Block(None, mixer, sum_norm=norms[0]), Block(None, dense, sum_norm=norms[1])))


def bert_encoder(
    config: Config,
    prefix: str = "bert",
    padding_id: int | None = None,
    layer: Callable[[Config, int], Layer] = bert_layer,
) -> TextEncoder:
    """A checkpoint with a head has `prefix` before the encoder's names."""

    def table(name: str, size: str) -> Array:
        return Array(f"embeddings.{name}_embeddings.weight", (config[size], config["hidden_size"]))

    length = config["max_position_embeddings"] - (0 if padding_id is None else padding_id + 1)
    if length < 1:
        raise config.error("max_position_embeddings leaves no position past pad_token_id")
    return TextEncoder(
        hidden_size=config["hidden_size"],
        epsilon=config["layer_norm_eps"],
        words=table("word", "vocab_size"),
        types=table("token_type", "type_vocab_size") if "type_vocab_size" in config else None,
        positions=table("position", "max_position_embeddings"),
        padding_id=padding_id,
        context_length=length,
        first_norm=layer_norm("embeddings.LayerNorm", config["hidden_size"]),
        layers=tuple(layer(config, index) for index in range(config["num_hidden_layers"])),
        naming=Naming({f"{prefix}.{name}": name for name in ("embeddings", "encoder", "pooler")} | _OLDER_NAMES),
        unused=("pooler", "classifier", "cls", "lm_head", "embeddings.position_ids", "embeddings.token_type_ids"),
    )


BERT = EncoderFamily(
    encoder=bert_encoder,
    classifier=lambda config: Classifier("cls", "classifier", dense="pooler.dense"),
    fields={**BERT_FIELDS, "type_vocab_size": SIZE},
    defaults={**BERT_DEFAULTS, "type_vocab_size": 2},
    inert=DROPOUTS,
)
