"""The real SmolVLM and SmolVLM2 against transformers in float32."""

import json

import numpy as np
import pytest
from PIL import Image, ImageDraw

from openllm.models.vision.description import TILES
from openllm.models.vision.families import folder_vision
from openllm.runners.choose import choose_runner
from openllm.text.tokenizers.light import load_light_tokenizer
from openllm_core.backend import ModelFiles, ModelSpec
from openllm_core.engine_config import EngineConfig
from tests.support.exactness import Harness
from tests.support.models import checkpoint
from tests.support.towers import noise, open_tower, reference_processor, reference_rows, tower_rows


@pytest.fixture(params=["HuggingFaceTB/SmolVLM-256M-Instruct", "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"])
def folder(request):
    return checkpoint(request.param)


@pytest.mark.parametrize("size", [(4032, 3024), (333, 777), (1, 5000)])
def test_an_image_has_the_processors_tiles_and_tokens(size, folder):
    vision, picture = folder_vision(folder), noise(*size)
    text, inputs = vision.processor.prepare(picture)
    batch = reference_processor(folder)(text=["<image>"], images=[[picture]], return_tensors="np")
    assert load_light_tokenizer(folder).encode(text, add_special_tokens=False) == batch["input_ids"][0].tolist()
    assert abs(vision.scaling.apply(inputs[TILES]) - batch["pixel_values"][0].transpose(0, 2, 3, 1)).max() < 1e-6


def test_a_tile_has_transformers_rows(folder, tmp_path):
    path, file = tmp_path / "model", "preprocessor_config.json"
    path.mkdir()
    for each in folder.iterdir():
        if each.name != file:
            (path / each.name).symlink_to(each)
    (path / file).write_text(json.dumps(json.loads((folder / file).read_text()) | {"do_image_splitting": False}))
    picture = Image.radial_gradient("L").convert("RGB")
    ImageDraw.Draw(picture).text((40, 100), "Harbour", "orange", font_size=48)
    (expected,) = reference_rows(path, [picture])
    whole, int8 = (tower_rows(open_tower(path, tmp_path, quantize=kind), picture) for kind in (None, "int8"))
    errors = [np.linalg.norm(rows - expected) / np.linalg.norm(expected) for rows in (whole, int8)]
    assert errors[0] < 1e-4
    assert errors[1] < 0.05


def test_the_text_model_is_fused(folder, tmp_path):
    engine = EngineConfig(runner="fused", kv_cache_dtype="float32")
    runner = choose_runner(ModelSpec(files=ModelFiles(folder, tmp_path), engine=engine), {}).runner
    harness = Harness(runner, folder, tolerance=1e-4)
    sequence = harness.sequence(20, 2)
    harness.step((sequence, 20, 20))
    harness.finish(sequence)
