"""Whole models in ggml's quantised types, mixed in every way, against the same weights as floats."""

import zlib

import numpy as np
import pytest

from openllm.models.description import EMBEDDING, HEAD
from openllm.models.reading import read_architecture
from openllm.runners.fused.cache import plan_cache
from openllm.runners.fused.packing import DecoderPacker
from openllm.runners.fused.runner import FusedRunner
from openllm.runners.fused.tables import Table
from openllm.weights.folder import FolderCheckpoint
from openllm.weights.packed_file import PackedFile
from openllm_core.engine_config import EngineConfig
from tests.runners.fused.test_fused import logits_of
from tests.support.ggml_blocks import BlockCheckpoint
from tests.support.tiny import tiny_checkpoint

SIZES = {"hidden_size": 256, "intermediate_size": 256, "head_dim": 64}
MODELS = {
    "qwen2": {**SIZES, "tie_word_embeddings": False},  # It has biases.
    "llama": {**SIZES, "tie_word_embeddings": True},
    "mixtral": {**SIZES, "num_experts_per_tok": 4},  # All of them, as a rounding can change a choice.
    "gemma4_text": {
        **SIZES,
        "global_head_dim": 64,
        "hidden_size_per_layer_input": 128,
        "vocab_size_per_layer_input": 259,
    },
}
TOKENS = np.random.default_rng(0).integers(259, size=50).tolist()


def mixed(module):
    """Even the experts of one layer differ, and some modules stay floats."""
    if "embed_tokens" in module or module == HEAD:
        return "Q6_K" if module.endswith(("tokens", HEAD)) else "Q4_K"
    if module.endswith(("router", "router.proj", "per_layer_projection")):
        return None
    return ("Q4_K", "Q6_K", "Q8_0", "Q4_K", None)[zlib.crc32(module.encode()) % 5]


@pytest.fixture
def load(tmp_path):
    def load(family, name, *, bits=None, threads=1, is_widened=False):
        path = tmp_path / "model"
        if not path.exists():
            tiny_checkpoint(path, family, **MODELS[family])
        architecture = read_architecture(FolderCheckpoint(path).config)
        checkpoint = BlockCheckpoint(FolderCheckpoint(path, architecture.naming), mixed, is_widened=is_widened)
        file = PackedFile(tmp_path, name, DecoderPacker(checkpoint, architecture, None, bits).entries)
        return FusedRunner(architecture, file, [], plan_cache(architecture, file, [], EngineConfig()), threads)

    return load


@pytest.mark.parametrize("family", MODELS)
def test_logits_are_near_those_of_the_floats_whatever_the_chunks_company_or_threads(family, load):
    expected = logits_of(load(family, "floats", is_widened=True), TOKENS)
    whole = logits_of(load(family, "blocks"), TOKENS)
    assert 0 < (np.abs(whole - expected).max(axis=1) / np.ptp(expected, axis=1)).max() < 0.03
    pieces = logits_of(load(family, "blocks", threads=3), TOKENS, (1, 3, 8, 21), company=[7] * 3)
    np.testing.assert_array_equal(pieces, whole)


@pytest.mark.parametrize("family", ["llama", "qwen2"])
def test_embeddings_are_exact_and_a_tied_head_is_stored_once(family, load):
    file, floats = load(family, "blocks").weights, load(family, "floats", is_widened=True).weights
    np.testing.assert_array_equal(Table(file, EMBEDDING).rows(TOKENS), floats.arrays[EMBEDDING][TOKENS])
    stored = sum(array.nbytes for name, array in file.arrays.items() if EMBEDDING in name and "layout" not in name)
    assert stored == (0 if family == "llama" else file.matrix(HEAD).panels.nbytes)
    assert file.matrix_bytes() == sum(each.nbytes for name, each in file.arrays.items() if ".panels" in name) - stored
    with pytest.raises(IndexError):
        Table(file, EMBEDDING).rows([272])


def test_blocks_are_never_quantised_again(load):
    kept, rounded = load("llama", "blocks").weights, load("llama", "rounded", bits=4).weights
    names = [name for name in kept.arrays if "down_proj" in name and mixed(name.partition("[")[0])]
    assert names
    for name in [*names, f"{HEAD}.panels"]:
        np.testing.assert_array_equal(rounded.arrays[name], kept.arrays[name])
