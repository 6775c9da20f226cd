"""From a config.json to the description of a model that embeds or ranks text."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from openllm.models.config_values import Config, typed_values
from openllm.models.description import Architecture
from openllm.models.encoders.bert import BERT
from openllm.models.encoders.decoders import decoder_classifier, read_decoder
from openllm.models.encoders.family import Classifier, EncoderFamily, TextEncoder
from openllm.models.encoders.modernbert import MODERNBERT
from openllm.models.encoders.mpnet import MPNET
from openllm.models.encoders.xlm_roberta import ROBERTA, XLM_ROBERTA
from openllm.models.reading import FOREIGN_FIELDS, check_layer_lists, refuse_foreign_fields

ENCODER_FAMILIES: dict[str, EncoderFamily] = {
    "bert": BERT,
    "camembert": XLM_ROBERTA,
    "modernbert": MODERNBERT,
    "mpnet": MPNET,
    "roberta": ROBERTA,
    "xlm-roberta": XLM_ROBERTA,
}
FOREIGN_TO_ENCODERS = FOREIGN_FIELDS | {
    "is_causal": False,
    "is_decoder": False,
    "add_cross_attention": False,
    "position_embedding_type": "absolute",
}
"""Each has the one value, but for null, that a family need not know."""


def read_backbone(stored: Mapping[str, Any], file: Path = Path("config.json")) -> Architecture | TextEncoder:
    """All up to the last hidden states. It is an `Architecture` if each token sees only those before it."""
    if family := ENCODER_FAMILIES.get(str(stored.get("model_type"))):
        return family.encoder(_checked(stored, family, file))
    return read_decoder(stored, file)


def read_classifier(stored: Mapping[str, Any], file: Path = Path("config.json")) -> Classifier:
    if family := ENCODER_FAMILIES.get(str(stored.get("model_type"))):
        return family.classifier(_checked(stored, family, file))
    return decoder_classifier(stored, file)


def _checked(stored: Mapping[str, Any], family: EncoderFamily, file: Path) -> Config:
    refuse_foreign_fields(stored, {*family.fields, *family.inert}, FOREIGN_TO_ENCODERS)
    given = {name: value for name, value in typed_values(stored, family.fields, file).items() if value is not None}
    config = Config({**family.defaults, **given}, file)
    check_layer_lists(config, family.fields)
    return config
