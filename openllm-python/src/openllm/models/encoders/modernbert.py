"""ModernBERT: norms before each block, a gated dense block, and a window and its own RoPE in two layers of three."""

from openllm.models.blocks import FULL, LAYER_TYPES, SLIDING, activation, slides
from openllm.models.config_values import NOT_NEGATIVE, OBJECT, ROPE_OBJECTS, ROPE_PARAMETERS, SIZE, SWITCH, TEXT, Config
from openllm.models.description import Array, Block, Dense, Layer, Product
from openllm.models.encoder_blocks import equal_parts, layer_norm, linear, plain_attention
from openllm.models.encoders.bert import BERT_DEFAULTS, SIZE_FIELDS
from openllm.models.encoders.family import Classifier, EncoderFamily, TextEncoder
from openllm.models.rope import parameters_for, read_rope
from openllm.weights.naming import Naming
from openllm_core.exceptions import UnsupportedError

_HEAD_ACTIVATIONS = {"gelu": "GELU", "silu": "SiLU", "relu": "ReLU", "tanh": "Tanh"}


def _layer(config: Config, index: int) -> Layer:
    hidden, width, prefix = config["hidden_size"], config["intermediate_size"], f"layers.{index}"
    has_window = slides(config, index, bool(index % config["global_attn_every_n_layers"]))
    qkv = equal_parts(f"{prefix}.attn.Wqkv", 3, hidden)
    mixer = plain_attention(config, config["num_attention_heads"], qkv, f"{prefix}.attn.Wo")
    parameters = parameters_for(config, SLIDING if has_window else FULL) | config.get("rope_scaling", {})
    base = {"rope_theta": config["local_rope_theta" if has_window else "global_rope_theta"]}
    mixer = mixer._replace(
        rope=read_rope(config.updated(base), mixer.head_size, parameters),
        window=config["local_attention"] // 2 + 1 if has_window else None,
    )
    dense = Dense(
        Product(hidden, equal_parts(f"{prefix}.mlp.Wi", 2, width)),
        linear(f"{prefix}.mlp.Wo", width, hidden),
        activation(config["hidden_activation"]),
    )
    first, second = (layer_norm(f"{prefix}.{name}_norm", hidden, config["norm_bias"]) for name in ("attn", "mlp"))
    return Layer((Block(first if index else None, mixer), Block(second, dense)))


def _encoder(config: Config) -> TextEncoder:
    if "sliding_window" in config:
        config = config.updated({"local_attention": 2 * config["sliding_window"]})
    return TextEncoder(
        hidden_size=config["hidden_size"],
        epsilon=config["norm_eps"],
        words=Array("embeddings.tok_embeddings.weight", (config["vocab_size"], config["hidden_size"])),
        context_length=config["max_position_embeddings"],
        first_norm=layer_norm("embeddings.norm", config["hidden_size"], config["norm_bias"]),
        layers=tuple(_layer(config, index) for index in range(config["num_hidden_layers"])),
        final_norm=layer_norm("final_norm", config["hidden_size"], config["norm_bias"]),
        naming=Naming({f"model.{name}": name for name in ("embeddings", "layers", "final_norm")}),
        unused=("head", "decoder", "classifier"),
    )


def _classifier(config: Config) -> Classifier:
    pooling, name = config["classifier_pooling"], config["classifier_activation"]
    if pooling not in ("cls", "mean") or name not in _HEAD_ACTIVATIONS:
        raise UnsupportedError(f"it does not know a classifier with {pooling} pooling and {name}")
    return Classifier(pooling, "classifier", "head.dense", _HEAD_ACTIVATIONS[name], "head.norm")


MODERNBERT = EncoderFamily(
    encoder=_encoder,
    classifier=_classifier,
    fields={
        **SIZE_FIELDS,
        **dict.fromkeys(("local_attention", "sliding_window", "global_attn_every_n_layers"), SIZE),
        **dict.fromkeys(("hidden_activation", "classifier_activation", "classifier_pooling"), TEXT),
        **dict.fromkeys(("global_rope_theta", "local_rope_theta"), ROPE_PARAMETERS["rope_theta"]),
        **dict.fromkeys(ROPE_OBJECTS, OBJECT),
        "layer_types": LAYER_TYPES,
        "norm_eps": NOT_NEGATIVE,
        "norm_bias": SWITCH,
    },
    defaults={
        **{name: BERT_DEFAULTS[name] for name in ("hidden_size", "num_attention_heads")},
        "vocab_size": 50368,
        "intermediate_size": 1152,
        "num_hidden_layers": 22,
        "max_position_embeddings": 8192,
        "local_attention": 128,
        "global_attn_every_n_layers": 3,
        "hidden_activation": "gelu",
        "classifier_activation": "gelu",
        "classifier_pooling": "cls",
        "global_rope_theta": 160000.0,
        "local_rope_theta": 10000.0,
        "norm_eps": 1e-5,
        "norm_bias": False,
    },
    inert=frozenset(
        {"embedding_dropout", "mlp_dropout", "classifier_dropout", "initializer_cutoff_factor"}
        | {"cls_token_id", "sep_token_id", "deterministic_flash_attn", "sparse_prediction", "sparse_pred_ignore_index"}
        | {"position_embedding_type", "head_dim"}  # With another head_dim than its own, transformers fails.
        | {"decoder_bias", "classifier_bias"}  # The tensors tell.
    ),
)
