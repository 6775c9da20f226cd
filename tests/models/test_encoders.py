"""Each encoder family's file against transformers' classes for that type."""

import dataclasses
import inspect
import json
import re
import sys

import attrs
import pytest
import torch
import transformers
from transformers.models.mpnet.modeling_mpnet import MPNetEncoder

from openllm.models.description import DistanceBiases
from openllm.models.encoders.reading import ENCODER_FAMILIES, FOREIGN_TO_ENCODERS, read_backbone, read_classifier
from openllm.models.reading import INERT_FIELDS
from openllm_core.exceptions import ModelLoadError


def described(config):
    return attrs.astuple(read_backbone(config)), read_classifier(config)


@pytest.mark.parametrize("model_type", ENCODER_FAMILIES)
def test_every_field_that_transformers_reads_is_accounted_for(model_type):
    config_class, family = transformers.CONFIG_MAPPING[model_type], ENCODER_FAMILIES[model_type]
    source = inspect.getsource(sys.modules[transformers.MODEL_MAPPING[config_class].__module__])
    read = {a or b for a, b in re.findall(r'config\.([a-z]\w+)\b(?!\()|getattr\([\w.]*config, "([a-z]\w+)"', source)}
    read |= set(re.findall(r'kwargs\.(?:get|pop)\("(\w+)"', inspect.getsource(config_class)))
    declared = {field.name for field in dataclasses.fields(config_class)}
    assert "hidden_size" in read
    of_heads = {"num_labels", "tie_word_embeddings"}
    assert (read | declared) - {*family.fields, *family.inert, *INERT_FIELDS, *FOREIGN_TO_ENCODERS} <= of_heads


@pytest.mark.parametrize("model_type", ENCODER_FAMILIES)
def test_a_field_that_is_left_out_has_the_value_that_transformers_gives_it(model_type):
    saved = json.loads(transformers.CONFIG_MAPPING[model_type]().to_json_string(use_diff=False))
    assert described({"model_type": model_type}) == described(saved)


def test_modernberts_config_as_it_is_published():
    published = {"global_attn_every_n_layers": 2, "global_rope_theta": 500.0, "local_rope_theta": 20.0}
    saved = json.loads(transformers.ModernBertConfig(**published).to_json_string(use_diff=False))
    saved = {name: value for name, value in saved.items() if name not in published}
    assert described({"model_type": "modernbert", **published}) == described(saved)
    assert described(saved) != described({"model_type": "modernbert"})


def test_mpnets_buckets():
    buckets = read_backbone({"model_type": "mpnet"}).find(DistanceBiases)[0].buckets
    reach = len(buckets) // 2
    expected = MPNetEncoder.relative_position_bucket(torch.arange(-600, 601)).tolist()
    assert [buckets[reach + max(-reach, min(distance, reach))] for distance in range(-600, 601)] == expected


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"model_type": "bert", "num_attention_heads": 7}, "7 heads"),
        ({"model_type": "bert", "hidden_size": "wide"}, "hidden_size"),
        ({"model_type": "roberta", "pad_token_id": 600}, "no position"),
        ({"model_type": "modernbert", "layer_types": ["full_attention"]}, "layer_types is shorter"),
    ],
)
def test_a_config_that_makes_no_model_is_refused(config, words):
    with pytest.raises(ModelLoadError, match=words):
        read_backbone(config)
