"""SqueezeLLM checkpoints, against transformers on a float32 twin that has the same weights."""

import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from openllm import LLM
from openllm.runners.choose import choose_runner
from openllm.weights.folder import FolderCheckpoint
from openllm_core.exceptions import ModelLoadError, UnsupportedError
from tests.support.exactness import Harness, chunked
from tests.support.models import SMOLLM, STORY_PROMPT, checkpoint
from tests.support.quantized import rewrite


def squeeze(source, folder):
    """Return a copy in which each output's table spans its own weights, and a twin in plain floats."""
    tensors = load_file(source / "model.safetensors")
    twin_tensors = dict(tensors)
    for name in [name for name in tensors if ".layers." in name and tensors[name].ndim == 2]:
        weight = tensors.pop(name).float()
        # The extremes must stay, or a real model writes nonsense.
        levels = torch.linspace(-1, 1, 16) * torch.linspace(-1, 1, 16).abs() ** 0.5
        table = levels * torch.where(levels < 0, -weight.amin(1, keepdim=True), weight.amax(1, keepdim=True))
        codes = torch.searchsorted((table[:, 1:] + table[:, :-1]) / 2, weight)
        twin_tensors[name] = table.gather(1, codes)
        words = (codes.reshape(len(codes), -1, 8) << torch.arange(0, 32, 4)).sum(-1).to(torch.int32)
        module = name.removesuffix("weight")
        tensors |= {f"{module}qweight": words.T.contiguous(), f"{module}lookup_table": table}
    path, twin = (
        shutil.copytree(source, folder / name, ignore=shutil.ignore_patterns("*.safetensors", "onnx"))
        for name in ("sq", "twin")
    )
    save_file(tensors, path / "model.safetensors")
    save_file(twin_tensors, twin / "model.safetensors")
    (path / "quant_config.json").write_text(json.dumps({"wbits": 4}))
    return path, twin


@pytest.fixture
def squeezed(tiny, tmp_path):
    return squeeze(tiny("qwen2"), tmp_path)


@pytest.mark.parametrize(("runner", "quantize"), [("fused", "squeezellm"), ("paged", None)])
def test_it_computes_with_the_exact_weights(runner, quantize, squeezed, make_spec):
    path, twin = squeezed
    expected, matrices = load_file(twin / "model.safetensors"), FolderCheckpoint(path).quantized
    assert len(matrices) == 14
    for name, matrix in matrices.items():
        np.testing.assert_array_equal(*matrix.widened_slabs(range(matrix.shape[0])), expected[f"{name}.weight"])
    chosen = choose_runner(make_spec(path, runner=runner, quantize=quantize, dtype="float32"), {})
    chunked(Harness(chosen.runner, twin, tolerance=1e-5))


def test_smollm_in_one_file_of_its_own_name_writes_what_its_twin_does(tmp_path):
    path, twin = squeeze(checkpoint(SMOLLM), tmp_path)
    torch.save(load_file(path / "model.safetensors"), path / "sq-smollm-w4-s0.pt")
    (path / "model.safetensors").unlink()
    replies = []
    for folder, quantize in ((path, "squeezellm"), (twin, None)):
        with LLM(str(folder), quantize=quantize, runner="fused") as llm:
            replies += llm.generate(STORY_PROMPT, max_new_tokens=12, temperature=0, logprobs=0).outputs
    assert len(replies[0].text.split()) > 8
    assert replies[0].text == replies[1].text
    assert replies[0].cumulative_logprob == pytest.approx(replies[1].cumulative_logprob, abs=0.01)


@pytest.mark.parametrize(
    ("tensor", "value", "message"),
    [
        ("vals", np.ones(3, np.float32), "Only dense"),
        ("lookup_table", np.ones((96, 8), np.float32), "table of 16 values"),
        ("qweight", np.ones((8, 96), np.float32), "codes in float32"),
    ],
)
@pytest.mark.parametrize("runner", ["fused", "paged"])
def test_what_is_not_dense_or_whole_is_refused(tensor, value, message, runner, squeezed, make_spec):
    rewrite(squeezed[0], lambda tensors: tensors.update({f"model.layers.0.mlp.up_proj.{tensor}": value}))
    with pytest.raises(ModelLoadError, match=message):
        choose_runner(make_spec(squeezed[0], runner=runner), {})


def test_three_bits_are_refused(squeezed, make_spec):
    (squeezed[0] / "quant_config.json").write_text(json.dumps({"wbits": 3}))
    with pytest.raises(UnsupportedError, match="SqueezeLLM checkpoint, which has 3 bits"):
        choose_runner(make_spec(squeezed[0]), {})
