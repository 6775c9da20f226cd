"""MPNet: a RoBERTa without token types, whose heads add a bias to each score by the distance between its tokens."""

from openllm.models.config_values import Config, Kind
from openllm.models.description import Array, Attention, DistanceBiases, Layer
from openllm.models.encoders.bert import BERT_DEFAULTS, BERT_FIELDS, DROPOUTS, bert_encoder, bert_layer
from openllm.models.encoders.family import EncoderFamily
from openllm.models.encoders.xlm_roberta import ROBERTA_CLASSIFIER

# transformers uses these whatever the config says.
_PADDING_ID, _NUM_BUCKETS, _FARTHEST = 1, 32, 128


def _bucket(distance: int) -> int:
    """Half are for each side. Of those, half hold one distance each, and the rest grow by the root of 2."""
    side = _NUM_BUCKETS // 2
    exact, length = side // 2, abs(distance)
    bucket = length if length < exact else exact + (length**2 // exact**2).bit_length() - 1
    return min(bucket, side - 1) + (side if distance > 0 else 0)


_BUCKETS = tuple(map(_bucket, range(-_FARTHEST, _FARTHEST + 1)))


def _layer(config: Config, index: int) -> Layer:
    first, second = bert_layer(config, index, ("attn.q", "attn.k", "attn.v", "attn.o", "LayerNorm")).blocks
    assert isinstance(first.body, Attention)
    shape = config["relative_attention_num_buckets"], config["num_attention_heads"]
    biases = DistanceBiases(Array("encoder.relative_attention_bias.weight", shape), _BUCKETS)
    return Layer((first._replace(body=first.body._replace(distance_biases=biases)), second))


MPNET = EncoderFamily(
    encoder=lambda config: bert_encoder(config, "mpnet", _PADDING_ID, _layer),
    classifier=lambda config: ROBERTA_CLASSIFIER,
    fields={
        **BERT_FIELDS,
        "relative_attention_num_buckets": Kind(int, f"{_NUM_BUCKETS} or more", lambda count: count >= _NUM_BUCKETS),
    },
    defaults={**BERT_DEFAULTS, "vocab_size": 30527, "relative_attention_num_buckets": _NUM_BUCKETS},
    inert=DROPOUTS | {"output_attentions"},
)
