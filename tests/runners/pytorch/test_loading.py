"""Loading a transformers model: what is refused, and in which words."""

import json
import shutil
import sys

import attrs
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from openllm.runners.plain.runner import load_plain
from openllm.runners.pytorch.devices import choose_dtype, gpu_kv_budget, select_gpus
from openllm.runners.pytorch.model import load_transformers_model
from openllm_core.exceptions import GpuNotAvailableError, ModelLoadError, UnsupportedError
from tests.support.exactness import Harness, alone, chunked, reference_model
from tests.support.models import MINILM, checkpoint

REMOTE_CODE = """
import pathlib
import transformers

pathlib.Path({marker!r}).touch()

class OwnConfig(transformers.BloomConfig):
    model_type = "own"

class OwnModel(transformers.BloomForCausalLM):
    config_class = OwnConfig
"""


@pytest.fixture
def folder(tiny, tmp_path):
    """A checkpoint that the test may spoil."""
    return shutil.copytree(tiny("llama"), tmp_path / "model")


def edit_config(folder, **changes):
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def refusal(spec, error):
    with pytest.raises(error) as caught:
        load_transformers_model(spec)
    assert "\n" not in str(caught.value)
    return str(caught.value)


def test_auto_is_float32_on_a_cpu_and_the_stored_type_on_a_gpu(tiny, make_spec):
    spec = make_spec(tiny("llama", dtype="bfloat16"))
    model = load_transformers_model(spec)
    assert model.dtype == torch.float32
    assert gpu_kv_budget(model, spec.engine) is None
    assert choose_dtype("auto", torch.bfloat16, as_stored=True) == torch.bfloat16


def test_pickled_tensors_load(folder, tiny, make_runner):
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    alone(Harness(make_runner(load_plain, folder), tiny("llama")))


def test_a_pickle_with_objects_is_refused_whatever_the_loader_keywords(folder, make_spec):
    torch.save({**load_file(folder / "model.safetensors"), "extra": folder}, folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    spec = attrs.evolve(make_spec(folder), loader_kwargs={"weights_only": False})
    assert "more than tensors" in refusal(spec, ModelLoadError)


def test_remote_code_runs_only_by_the_flag(tiny, tmp_path, make_spec, make_runner, monkeypatch):
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.setattr(sys, "path", list(sys.path))
    folder, marker = shutil.copytree(tiny("bloom"), tmp_path / "own"), tmp_path / "ran"
    (folder / "own.py").write_text(REMOTE_CODE.format(marker=str(marker)))
    edit_config(
        folder, model_type="own", auto_map={"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    )
    assert "--trust-remote-code" in refusal(make_spec(folder), ModelLoadError)
    assert not marker.exists()
    chunked(Harness(make_runner(load_plain, folder, trust_remote_code=True), tiny("bloom")))
    assert marker.exists()


@pytest.mark.parametrize(
    ("changes", "error", "words"),
    [
        ({"model_type": "novel"}, UnsupportedError, "does not know the architecture 'novel'"),
        ({"hidden_size": 2**20, "intermediate_size": 2**22}, ModelLoadError, "GiB of memory"),
        ({"num_hidden_layers": 3}, ModelLoadError, "lacks 9 of LlamaForCausalLM's weights"),
        ({"intermediate_size": 32}, ModelLoadError, "is (64, 96), and config.json says (64, 32)"),
    ],
)
def test_a_bad_checkpoint_is_one_clear_line(changes, error, words, folder, make_spec):
    edit_config(folder, **changes)
    assert words in refusal(make_spec(folder), error)


def test_a_cut_file_is_one_clear_line(folder, make_spec):
    file = folder / "model.safetensors"
    file.write_bytes(file.read_bytes()[:5000])
    assert str(folder) in refusal(make_spec(folder), ModelLoadError)


def test_a_missing_head_is_not_made_up(folder, make_spec):
    weights = {name: weight.clone() for name, weight in load_file(folder / "model.safetensors").items()}
    del weights["lm_head.weight"]
    save_file(weights, folder / "model.safetensors")
    assert "lm_head.weight" in refusal(make_spec(folder), ModelLoadError)


def test_an_encoder_is_pointed_to_embeddings(make_spec):
    assert "--embedding-model" in refusal(make_spec(checkpoint(MINILM)), UnsupportedError)


@pytest.mark.parametrize("engine", [{"dtype": "int8_float32"}, {"quantize": "awq"}, {"tensor_parallel_size": 2}])
def test_settings_that_it_cannot_honour_are_refused_by_name(engine, tiny, make_spec):
    with pytest.raises(UnsupportedError) as caught:
        load_transformers_model(make_spec(tiny("llama"), **engine))
    assert [caught.value.param] == list(engine)


def test_a_users_loader_gets_the_keywords(tiny, make_spec):
    given, model = {}, reference_model(tiny("llama")).train()
    spec = attrs.evolve(
        make_spec(tiny("llama")), loader_kwargs={"own": 1}, load_model=lambda **kw: given.update(kw) or model
    )
    assert load_transformers_model(spec) is model
    assert not model.training
    assert given == {"dtype": torch.float32, "trust_remote_code": False, "own": 1}


GPUS = ["GPU-aa11", "GPU-ab22"]


@pytest.mark.parametrize(
    ("names", "indices"),
    [((), [0, 1]), (("all",), [0, 1]), (("cpu",), []), (("1", "cuda:0", "1"), [1, 0]), (("GPU-ab",), [1])],
)
def test_devices_are_chosen_by_index_or_uuid(names, indices):
    assert select_gpus(names, GPUS) == indices


@pytest.mark.parametrize(("names", "visible"), [(("0",), []), (("2",), GPUS), (("GPU-a",), GPUS)])
def test_a_device_that_is_not_there_is_refused(names, visible):
    with pytest.raises(GpuNotAvailableError, match=repr(names[0])):
        select_gpus(names, visible)
