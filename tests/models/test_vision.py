"""The towers' configs and their ways of preparing an image, against transformers'."""

import dataclasses
import json
import random
import shutil

import attrs
import numpy as np
import pytest
import torch
import transformers

from openllm.models.reading import INERT_FIELDS
from openllm.models.vision.description import TILES
from openllm.models.vision.families import TOWERS, folder_vision, read_vision
from openllm.models.vision.smolvlm import buckets
from openllm_core.exceptions import ModelLoadError, UnsupportedError, ValidationError
from tests.support.towers import noise, reference_processor, save_processor, seeing_folder

ODD_SIZES = [(1, 1), (1, 5000), (5000, 1), (3, 3), (2, 3), (3, 200), (26, 26), (52, 26), (30, 30), (2000, 1500)]
COLOURS = {"do_normalize": True, "image_mean": [0.1, 0.5, 0.7], "image_std": [0.2, 0.3, 0.9], "rescale_factor": 0.01}
PAN_AND_SCAN = {"do_pan_and_scan": True, "pan_and_scan_min_crop_size": 20, "pan_and_scan_max_num_crops": 3}


@pytest.fixture
def edited(tmp_path):
    def edit(name, tower=None, **preparation):
        path = shutil.copytree(seeing_folder(name), tmp_path / name, dirs_exist_ok=True)
        save_processor(path, name, **preparation)
        config = json.loads((path / "config.json").read_text())
        config["vision_config"] |= tower or {}
        (path / "config.json").write_text(json.dumps(config))
        return path

    return edit


def as_tiles(batch, vision):
    """The processor's pixels, put back together as [tile, y, x, colour]."""
    pixels, size, merge = batch["pixel_values"], vision.patch_size, vision.merge_size
    if "image_grid_thw" in batch:
        _, rows, columns = batch["image_grid_thw"][0]
        frames = pixels.reshape(rows // merge, columns // merge, merge, merge, 3, -1, size, size)
        return frames[..., 0, :, :].transpose(0, 2, 5, 1, 3, 6, 4).reshape(1, rows * size, columns * size, 3)
    if "image_position_ids" in batch:
        columns, rows = batch["image_position_ids"][0].max(axis=0) + 1
        patches = pixels[0, : rows * columns].reshape(rows, columns, size, size, 3)
        return patches.swapaxes(1, 2).reshape(1, rows * size, columns * size, 3)
    return pixels.reshape(-1, *pixels.shape[-3:]).transpose(0, 2, 3, 1)


@pytest.mark.parametrize(
    ("name", "preparation"),
    [
        ("idefics3", {}),
        ("idefics3", {"size": {"longest_edge": 101}, **COLOURS}),
        ("idefics3", {"size": {"width": 60, "height": 20}, "resample": 0}),
        ("smolvlm", {"do_image_splitting": False, "do_rescale": False}),
        ("smolvlm", {"size": {"longest_edge": 26}, "do_normalize": False}),
        ("gemma3", {"do_convert_rgb": None, "do_pan_and_scan": None, "image_mean": 0.3}),
        ("gemma3", {**PAN_AND_SCAN, **COLOURS}),
        ("gemma4", {}),
        ("gemma4", {"max_soft_tokens": 140, **COLOURS}),
        ("qwen3_5", {}),
        ("qwen3_5", {"min_pixels": 3000, "max_pixels": 9000, "resample": 2}),
        ("qwen3_5", {"size": {"min_pixels": 1, "max_pixels": 2}, "min_pixels": 64, "max_pixels": 90000}),
    ],
)
def test_an_image_is_prepared_as_by_the_checkpoints_own_processor(name, preparation, edited):
    path, generator = edited(name, **preparation), random.Random(0)
    vision, theirs = folder_vision(path), reference_processor(path)
    # Gemma 3's processor takes these only with each call.
    options = {field: value for field, value in preparation.items() if "pan_and_scan" in field and value}
    sizes = [tuple(round(2 ** generator.uniform(0, 9)) for _ in "xy") for _ in range(60)]
    for size in (*ODD_SIZES, *sizes):
        picture = noise(*size)
        if name == "qwen3_5" and max(size) > 200 * min(size):
            with pytest.raises(ValueError, match="aspect ratio"):
                theirs.image_processor(picture)
            with pytest.raises(ValidationError, match=f"{size[0]} x {size[1]} pixels is too thin"):
                vision.processor.prepare(picture)
            continue
        text, inputs = vision.processor.prepare(picture)
        batch = theirs(text=[vision.processor.placeholder], images=[[picture]], return_tensors="np", **options)
        assert theirs.tokenizer.encode(text) == batch["input_ids"][0].tolist(), size
        assert inputs[TILES].dtype == np.uint8
        np.testing.assert_allclose(vision.scaling.apply(inputs[TILES]), as_tiles(batch, vision), rtol=1e-6, atol=1e-5)
        num_tokens = len(inputs[TILES]) * np.prod(vision.token_grid(inputs))
        assert (batch["input_ids"] == vision.image_token_id).sum() == num_tokens


@pytest.mark.parametrize(
    ("preparation", "size"),
    [({"size": {"longest_edge": 5000}}, (900, 7)), ({"do_resize": False}, (70, 30)), ({"do_resize": False}, (9, 4))],
)
def test_smolvlms_rarer_sizes(preparation, size, edited):
    path = edited("idefics3", **preparation)
    vision, batch = folder_vision(path), reference_processor(path).image_processor(noise(*size))
    tiles = vision.processor.prepare(noise(*size)).inputs[TILES]
    np.testing.assert_allclose(vision.scaling.apply(tiles), as_tiles(batch, vision), atol=1e-6)


@pytest.mark.parametrize(("num_patches", "num_buckets"), [(32, 32), (27, 27), (26, 26), (16, 32), (24, 27), (26, 70)])
def test_smolvlms_patches_take_the_positions_that_transformers_gives_them(num_patches, num_buckets):
    config = transformers.Idefics3VisionConfig(hidden_size=1, image_size=num_buckets, patch_size=1)
    embeddings = transformers.models.idefics3.modeling_idefics3.Idefics3VisionEmbeddings(config).requires_grad_(False)
    embeddings.patch_embedding.bias.zero_()
    embeddings.position_embedding.weight[:, 0] = torch.arange(num_buckets**2)
    square = (num_patches, num_patches)
    theirs = embeddings(torch.zeros(1, 3, *square), torch.ones(1, *square, dtype=torch.bool))
    assert buckets(num_patches, num_buckets).tolist() == theirs[0, :num_patches, 0].tolist()


def test_qwens_tokens_have_transformers_positions_in_the_decoder():
    path = seeing_folder("qwen3_5")
    vision, picture = folder_vision(path), noise(50, 30)
    batch = reference_processor(path)(text=["<|image_pad|>a"], images=[picture], return_tensors="pt")
    model = transformers.AutoModel.from_config(transformers.AutoConfig.from_pretrained(path))
    theirs, _ = model.get_rope_index(**batch)
    ours = vision.positions(vision.processor.prepare(picture).inputs)
    assert [*ours.tolist(), [ours.max() + 1] * 3] == theirs[:, 0].T.tolist()
    rotary = model.language_model.rotary_emb
    axes = rotary.recomposition_frequencies(torch.arange(3)[:, None].repeat(1, len(rotary.inv_freq)))
    assert list(vision.rope_axes(len(rotary.inv_freq))) * 2 == axes.tolist()


def tower_class(model_type):
    return type(transformers.CONFIG_MAPPING[model_type](vision_config={}).vision_config)


@pytest.mark.parametrize("model_type", TOWERS)
def test_every_field_of_a_tower_is_accounted_for_and_has_transformers_default(model_type):
    family, defaults = TOWERS[model_type], tower_class(model_type)()
    declared = {field.name for field in dataclasses.fields(defaults)}
    assert "patch_size" in declared
    assert declared <= {*family.tower_fields, *family.inert, *INERT_FIELDS, "is_encoder_decoder"}
    theirs = defaults.to_dict() | (getattr(defaults, "rope_parameters", None) or {})
    ours = {name: default for name, (_, default) in family.tower_fields.items() if default is not None}
    assert ours == {name: theirs[name] for name in ours}
    whole = transformers.CONFIG_MAPPING[model_type]()
    for fields, config in ((family.model_fields, whole), (family.text_fields, whole.text_config)):
        assert all(default in (None, getattr(config, name, None)) for name, (_, default) in fields.items())
    assert all(getattr(whole.text_config, name) == value for name, value in family.text_defaults.items())


@pytest.mark.parametrize("name", ["idefics3", "smolvlm", "gemma3", "gemma4", "qwen3_5"])
def test_every_field_of_a_processor_is_accounted_for_and_has_transformers_default(name):
    fields, theirs = TOWERS[name].processor_fields, type(reference_processor(seeing_folder(name)).image_processor)
    taken = set(theirs._preprocess.__code__.co_varnames[: theirs._preprocess.__code__.co_argcount])
    # Tiles are all of one size, so nothing is padded.
    assert taken - fields.keys() <= {"self", "images", "return_tensors", "return_row_col_info", "do_pad"}
    for field, (_, default) in fields.items():
        if (usual := getattr(theirs, field, None)) is not None:
            assert np.all(np.array(usual) == default), field


def test_a_processor_is_also_read_from_within_processor_config_json(edited):
    path = edited("gemma4", max_soft_tokens=140)
    apart = folder_vision(path)
    fields = json.loads((path / "preprocessor_config.json").read_text())
    save_processor(path, "gemma4")
    (path / "processor_config.json").write_text(json.dumps({"image_processor": fields}), "utf-8-sig")
    assert folder_vision(path).processor == apart.processor != folder_vision(seeing_folder("gemma4")).processor


def test_the_tokenizer_names_the_tokens(edited):
    path = edited("gemma4")
    names = {"boi_token": {"content": "["}, "extra_special_tokens": {"image_token": "x", "eoi_token": "]"}}
    (path / "tokenizer_config.json").write_text(json.dumps(names))
    assert folder_vision(path).processor.prepare(noise(9, 9)).text == f"[{'x' * 64}]"


def test_a_model_without_a_tower_or_a_processor_does_not_see(edited):
    assert read_vision({"model_type": "llama"}, {}) is None
    assert read_vision({"model_type": "gemma4", "vision_config": None}, {}) is None
    path = edited("gemma3")
    (path / "preprocessor_config.json").unlink()
    assert folder_vision(path) is None


@pytest.mark.parametrize(
    ("name", "tower", "preparation", "cause"),
    [
        ("idefics3", {}, {"image_processor_type": "CLIPImageProcessor"}, "CLIPImageProcessor"),
        ("idefics3", {}, {"size": {"shortest_edge": 30}}, "size only as longest_edge"),
        ("idefics3", {}, {"max_image_size": {"longest_edge": 20}}, "whole tokens"),
        ("idefics3", {"hidden_act": "mish"}, {}, "mish"),
        ("gemma3", {"model_type": "clip_vision_model"}, {}, "clip_vision_model"),
        ("gemma3", {}, {"size": {"height": 30, "width": 60}}, "squares of 30"),
        ("gemma4", {}, {"do_resize": False}, "do_resize"),
        ("gemma4", {"position_embedding_size": 100}, {}, "no positions"),
        ("qwen3_5", {"rope_parameters": {"rope_type": "yarn"}}, {}, "RoPE"),
        ("qwen3_5", {}, {"merge_size": 3}, "merge_size"),
    ],
)
def test_what_is_not_understood_is_left_to_transformers(name, tower, preparation, cause, edited):
    with pytest.raises(UnsupportedError, match=cause):
        folder_vision(edited(name, tower, **preparation))


@pytest.mark.parametrize(
    ("field", "value"),
    [("resample", 9), ("image_std", [1, 0, 1]), ("image_mean", [1, 2]), ("max_soft_tokens", 71), ("patch_size", "big")],
)
def test_a_bad_value_is_one_line_that_names_the_file_and_the_field(field, value, edited):
    with pytest.raises(ModelLoadError, match=rf"^.*preprocessor_config\.json.*{field}.*$"):
        folder_vision(edited("gemma4", **{field: value}))


def test_a_value_whose_meaning_is_plain_is_read_as_a_clean_one(edited):
    clean = folder_vision(seeing_folder("idefics3"))
    typed = folder_vision(edited("idefics3", {"patch_size": 4.0}, size={"longest_edge": "52"}, do_resize="true"))
    assert typed.processor == clean.processor
    assert attrs.astuple(typed.encoder) == attrs.astuple(clean.encoder)
