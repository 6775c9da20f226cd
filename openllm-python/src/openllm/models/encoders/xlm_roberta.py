"""XLM-RoBERTa, RoBERTa and CamemBERT: a BERT whose positions count from past the padding token's id."""

import attrs

from openllm.models.config_values import COUNT
from openllm.models.encoders.bert import BERT, bert_encoder
from openllm.models.encoders.family import Classifier, EncoderFamily

ROBERTA_CLASSIFIER = Classifier("cls", "classifier.out_proj", dense="classifier.dense")

XLM_ROBERTA = EncoderFamily(
    encoder=lambda config: bert_encoder(config, "roberta", config["pad_token_id"]),
    classifier=lambda config: ROBERTA_CLASSIFIER,
    fields={**BERT.fields, "pad_token_id": COUNT},
    defaults={**BERT.defaults, "pad_token_id": 1},
    inert=BERT.inert,
)
ROBERTA = attrs.evolve(XLM_ROBERTA, defaults={**XLM_ROBERTA.defaults, "vocab_size": 50265})
