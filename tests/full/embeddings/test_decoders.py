"""Every family of decoders as an embedder, saved without its head."""

import pytest
import torch
import transformers

from tests.support.embedders import assert_states_match
from tests.support.families import MODELS, family_checkpoint


@pytest.mark.parametrize("name", MODELS)
def test_states(name, tmp_path):
    whole = family_checkpoint(tmp_path / "whole", name)
    transformers.AutoModel.from_pretrained(whole, dtype=torch.float32).save_pretrained(tmp_path / "bare")
    assert_states_match(tmp_path / "bare", (70, 1, 17))
