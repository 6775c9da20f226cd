"""SmolLM2 as GPTQModel quantised it, against GPTQModel's own logits."""

import contextlib
import shutil

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from openllm.runners.choose import choose_runner
from openllm.runners.step import Chunk
from openllm.weights.folder import FolderCheckpoint
from openllm_core.backend import ModelFiles, ModelSpec
from openllm_core.engine_config import EngineConfig
from tests.full.quantized.make_checkpoints import RECIPES, WHOLE
from tests.support.exactness import reference_logits
from tests.support.server import ServerProcess

# We round activations to 8 bits, and GPTQModel does not. That adds up over the layers.
MOST_ERROR = {name: 0.07 if name == WHOLE else 0.015 for name in RECIPES}


def tools_result(made, name):
    with np.load(made / f"{name}.npz") as saved:
        return saved["tokens"].tolist(), saved["logits"]


def distance(logits, expected):
    """Relative to their size, and without the shifts of whole rows, which change no probability."""
    logits, expected = (rows - rows.mean(1, keepdims=True) for rows in (logits, expected))
    return np.linalg.norm(logits - expected) / np.linalg.norm(expected)


@pytest.fixture
def error_of(made, tmp_path):
    """How far a runner's logits are from the tool's. The last few tokens come one by one."""

    def measure(name, runner_name, path=None):
        tokens, expected = tools_result(made, name)
        spec = ModelSpec(
            files=ModelFiles(path or made / name, tmp_path / "cache"),
            engine=EngineConfig(runner=runner_name, device="cpu"),
        )
        num_prompt = len(tokens) - 4
        steps = [(0, tokens[:num_prompt]), *((start, [tokens[start]]) for start in range(num_prompt, len(tokens)))]
        with contextlib.closing(choose_runner(spec, {}).runner) as runner:
            runner.allocate(4)
            chunks = (Chunk(0, ids, start, [0, 1, 2, 3], len(ids), num_prompt) for start, ids in steps)
            logits = np.concatenate([runner.run([chunk]).copy() for chunk in chunks])
        return distance(logits, expected)

    return measure


@pytest.mark.parametrize("runner", ["fused", "paged"])
@pytest.mark.parametrize("name", RECIPES)
def test_logits_are_the_tools(name, runner, error_of):
    assert error_of(name, runner) < MOST_ERROR[name]


@pytest.mark.parametrize("name", RECIPES)
def test_without_the_rounding_of_activations_little_is_left(name, made):
    """Only that the tool computes AWQ in float16."""
    config = transformers.AutoConfig.from_pretrained(made / name)
    del config.quantization_config
    matrices = FolderCheckpoint(made / name).quantized
    weights = load_file(made / name / "model.safetensors")
    for module, matrix in matrices.items():
        weights[f"{module}.weight"] = torch.cat([*map(torch.from_numpy, matrix.widened_slabs(range(matrix.width)))])
    model = transformers.LlamaForCausalLM.from_pretrained(None, config=config, state_dict=weights, dtype=torch.float32)
    tokens, expected = tools_result(made, name)
    assert distance(reference_logits(model, tokens, len(tokens)), expected) < (2e-3 if name == "awq" else 1e-4)


def _raise_zero_points(tensors, module):
    tensors[f"{module}.qzeros"] += 0x11111111


def _forget_the_order(tensors, module):
    tensors[f"{module}.g_idx"] = tensors[f"{module}.g_idx"].sort().values


@pytest.mark.parametrize(
    ("name", "spoil"),
    [
        (WHOLE, _raise_zero_points),
        (WHOLE, _forget_the_order),
        ("gptq-v2", _forget_the_order),
        ("gptq-asymmetric", _raise_zero_points),
        ("awq", _raise_zero_points),
    ],
)
def test_one_wrong_layer_would_fail(name, spoil, made, error_of, tmp_path):
    path = shutil.copytree(made / name, tmp_path / "spoilt")
    tensors = load_file(made / name / "model.safetensors")
    for key in tensors:
        if key.startswith("model.layers.1.") and key.endswith(".qweight"):
            spoil(tensors, key.removesuffix(".qweight"))
    save_file(tensors, path / "model.safetensors")
    assert error_of(name, "fused", path) > 2 * MOST_ERROR[name]


def test_the_mixed_checkpoint_is_mixed(made):
    tensors = load_file(made / "gptq-mixed" / "model.safetensors")
    assert "model.layers.0.self_attn.q_proj.weight" in tensors
    assert tensors["model.layers.1.self_attn.q_proj.qzeros"].shape == (1, 576 // 8)
    assert tensors["model.layers.1.mlp.down_proj.qzeros"].shape == (1536 // 64, 576 // 4)


def test_over_http(made):
    tokens, logits = tools_result(made, WHOLE)
    with ServerProcess(made / WHOLE, device="cpu") as server:
        scoring = {"prompt": tokens, "echo": True, "logprobs": 0, "max_tokens": 1}
        (scored,) = server.http.post("/v1/completions", json=scoring).raise_for_status().json()["choices"]
        question = {"messages": [{"role": "user", "content": "What is the capital of France?"}], "max_tokens": 16}
        reply = server.http.post("/v1/chat/completions", json=question | {"temperature": 0}).raise_for_status().json()
        assert "runs on the fused runner" in server.log()
    expected = torch.from_numpy(logits).log_softmax(-1)[range(len(tokens) - 1), tokens[1:]].numpy()
    assert np.abs(scored["logprobs"]["token_logprobs"][1 : len(tokens)] - expected).mean() < 0.2
    assert "Paris" in reply["choices"][0]["message"]["content"]
