"""Weights that may change are not read through a map, since `cp` over them would end the process."""

import os
import shutil

import attrs
import numpy as np
import psutil
import pytest
import torch
from safetensors.numpy import save_file

from openllm.runners.pytorch import model as loader
from openllm.weights.tensor_files import TensorFiles
from openllm_core import ModelLoadError

WEIGHT = np.arange(2**14, dtype=np.float32).reshape(-1, 4)


def test_rows_that_were_cut_off_are_an_error_and_the_others_are_read(tmp_path):
    save_file({"a": WEIGHT[:3], "w": WEIGHT}, tmp_path / "model.safetensors")
    checkpoint = TensorFiles(tmp_path)
    os.truncate(tmp_path / "model.safetensors", 4096)
    np.testing.assert_equal(checkpoint.read("w", slice(5, 9)), WEIGHT[5:9])
    with pytest.raises(ModelLoadError, match="ends within w"):
        checkpoint.read("w")


def test_a_pickle_that_may_change_is_read_whole(tmp_path):
    file = tmp_path / "pytorch_model.bin"
    torch.save({"w": torch.from_numpy(WEIGHT)}, file)
    checkpoint = TensorFiles(tmp_path, may_change=True)
    file.write_bytes(bytes(file.stat().st_size))
    np.testing.assert_equal(checkpoint.read("w"), WEIGHT)


@pytest.mark.parametrize(
    ("may_change", "room", "is_mapped"), [(True, 2**40, False), (True, 0, True), (False, 2**40, True)]
)
def test_torch_maps_weights_that_may_change_only_for_want_of_memory(
    may_change, room, is_mapped, tiny, make_spec, tmp_path, monkeypatch
):
    spec = make_spec(shutil.copytree(tiny("llama"), tmp_path / "model"))
    monkeypatch.setattr(loader, "available_memory", lambda: room)
    monkeypatch.setattr(loader, "unmap", lambda model: None)  # It would hide how they were read.
    model = loader.load_transformers_model(attrs.evolve(spec, files=attrs.evolve(spec.files, may_change=may_change)))
    mapped = {region.path for region in psutil.Process().memory_maps()}
    assert (str(spec.files.path / "model.safetensors") in mapped) == is_mapped, type(model)
