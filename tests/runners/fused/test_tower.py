"""Each tower's rows against those of transformers in float32."""

import shutil
import subprocess
import sys

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from openllm.runners.fused import tower as tower_module
from openllm.runners.fused.encoder import finish
from openllm_core.exceptions import GenerationError
from tests.support.towers import SEEING, noise, open_tower, reference_rows, seeing_folder, tower_rows


@pytest.mark.parametrize("name", SEEING)
def test_a_tower_gives_the_rows_that_transformers_gives(name, tmp_path):
    path = seeing_folder(name)
    tower, pictures = open_tower(path, tmp_path), [noise(70, 45), noise(9, 150), noise(1, 1)]
    for picture, expected in zip(pictures, reference_rows(path, pictures), strict=True):
        np.testing.assert_allclose(tower_rows(tower, picture), expected, atol=1e-4)


@pytest.mark.parametrize("name", ["idefics3", "gemma4", "gemma4_unified", "qwen3_5"])
def test_images_that_take_turns_in_small_pieces_get_the_same_rows(name, tmp_path, monkeypatch):
    pictures, whole = [noise(70, 45), noise(40, 90)], open_tower(seeing_folder(name), tmp_path)
    monkeypatch.setattr(tower_module, "_PIXELS_AT_ONCE", 130)
    tower = open_tower(seeing_folder(name), tmp_path, threads=2)
    first, second = (tower.encode(tower.vision.processor.prepare(picture).inputs) for picture in pictures)
    for _ in range(15):
        next(first), next(second)
    for pieces, picture in zip((first, second), pictures, strict=True):
        np.testing.assert_array_equal(finish(pieces), tower_rows(whole, picture))


def test_a_large_image_gets_a_warning_or_is_refused_if_memory_is_short(tmp_path, monkeypatch, caplog):
    tower = open_tower(seeing_folder("qwen3_5"), tmp_path)
    monkeypatch.setattr(tower_module, "_MANY_PATCHES", 50)
    tower_rows(tower, noise(16, 16))
    assert not caplog.text
    tower_rows(tower, noise(40, 40))
    assert "may take minutes" in caplog.text
    monkeypatch.setattr(tower_module, "available_memory", lambda: 100_000)
    with pytest.raises(GenerationError, match=r"GiB is free.*lower max_pixels"):
        tower_rows(tower, noise(40, 40))


def test_a_tower_is_quantised_to_no_fewer_than_8_bits(tmp_path):
    path = seeing_folder("idefics3")
    whole, int8, int4 = (
        tower_rows(open_tower(path, tmp_path, quantize=kind), noise(30, 30)) for kind in (None, "int8", "int4")
    )
    assert 0 < np.linalg.norm(int8 - whole) / np.linalg.norm(whole) < 0.03
    np.testing.assert_array_equal(int4, int8)


@pytest.mark.parametrize(
    ("name", "spellings"),
    [
        ("gemma3", ["vision_tower.vision_model.", "model.vision_tower.", "vision_tower."]),
        ("gemma4_unified", ["embed_vision.multimodal_embedder.embedding_proj", "embed_vision.embedding_proj"]),
    ],
)
def test_tensors_are_found_under_each_name_that_transformers_loads(name, spellings, tmp_path):
    original = seeing_folder(name)
    tensors = load_file(original / "model.safetensors")
    expected = tower_rows(open_tower(original, tmp_path), noise(9, 9))
    saved = next(old for old in spellings if any(old in key for key in tensors))
    for index, new in enumerate(spellings):
        path = shutil.copytree(original, tmp_path / str(index))
        save_file({key.replace(saved, new): tensor for key, tensor in tensors.items()}, path / "model.safetensors")
        np.testing.assert_array_equal(tower_rows(open_tower(path, path / "cache"), noise(9, 9)), expected)


def test_seeing_imports_neither_torch_nor_transformers(tmp_path):
    program = """
import pathlib, sys, PIL.Image
from openllm.models.vision.families import folder_vision
from openllm.runners.fused.encoder import finish
from openllm.runners.fused.tower import load_tower
from openllm_core.backend import ModelFiles
from openllm_core.engine_config import EngineConfig

files = ModelFiles(*map(pathlib.Path, sys.argv[1:]))
vision = folder_vision(files.path)
inputs = vision.processor.prepare(PIL.Image.new("RGB", (9, 9))).inputs
rows = finish(load_tower(vision, files, EngineConfig(threads=1)).encode(inputs))
print(len(rows), *{"torch", "transformers"} & sys.modules.keys())
"""
    command = [sys.executable, "-c", program, seeing_folder("gemma3"), tmp_path]
    assert subprocess.run(command, capture_output=True, text=True, check=True).stdout == "25\n"
