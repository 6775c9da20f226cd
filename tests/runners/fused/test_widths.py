"""Where int4 spends its bits."""

from contextlib import closing

import numpy as np
import pytest

from openllm.kernels.matrix import FORMAT_BITS
from openllm.models.description import EMBEDDING, HEAD
from openllm.runners.fused import load_fused
from openllm.runners.fused.tables import Table
from openllm.weights.folder import FolderCheckpoint
from openllm_core.backend import ModelFiles
from openllm_core.engine_config import EngineConfig
from tests.support.tiny import tiny_checkpoint


def packed(path, family, quantize="int4", **config):
    tiny_checkpoint(path / "model", family, **config)
    with closing(load_fused(ModelFiles(path / "model", path / "cache"), EngineConfig(quantize=quantize), {})) as runner:
        return runner.weights


def bits_of(file):
    """By the first module of each matrix of the first layer."""
    names = [name.removesuffix(".panels") for name in file.arrays if name.endswith(".panels")]
    own = [name for name in names if name == HEAD or "layers.0." in name]
    return {name.partition("[")[0].rpartition(".")[2]: FORMAT_BITS[file.matrix(name).format] for name in own}


@pytest.mark.parametrize(("num_kv_heads", "wider"), [(4, {"v_proj": 5}), (2, {"k_proj": 6})])
def test_a_dense_model_widens_its_values_its_way_down_and_its_head(num_kv_heads, wider, tmp_path):
    file = packed(tmp_path, "llama", num_attention_heads=4, num_key_value_heads=num_kv_heads)
    assert bits_of(file) == {"q_proj": 4, "o_proj": 4, "gate_proj": 4, "down_proj": 5, HEAD: 6, **wider}


def test_a_mixture_widens_all_but_its_experts_and_keeps_its_router(tmp_path):
    bits = bits_of(packed(tmp_path, "mixtral"))
    assert bits.pop("router") >= 16
    assert bits == {"q_proj": 6, "o_proj": 6, "gate_proj": 4, "down_proj": 4, HEAD: 6}


def test_int8_has_eight_bits_throughout(tmp_path):
    assert set(bits_of(packed(tmp_path, "llama", "int8")).values()) == {8}


@pytest.mark.parametrize("hidden_size", [64, 256])
def test_a_tied_head_is_stored_once(hidden_size, tmp_path):
    file = packed(tmp_path, "llama", hidden_size=hidden_size, tie_word_embeddings=True)
    original = FolderCheckpoint(tmp_path / "model").read(f"{EMBEDDING}.weight").astype(np.float32)
    rows = Table(file, EMBEDDING).rows(list(range(len(original))))
    assert not [name for name in file.arrays if EMBEDDING in name]
    assert 0 < np.linalg.norm(rows - original) / np.linalg.norm(original) < 0.02
