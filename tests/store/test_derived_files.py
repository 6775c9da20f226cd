"""Packed files are a cache, and checkpoints may be damaged."""

import json
import random

import numpy as np
import pytest

from openllm import store
from openllm.weights.packed_file import PackedFile
from openllm.weights.tensor_files import TensorFiles
from openllm_core import ModelLoadError, UnsupportedError
from tests.support.store import model_files, write_files

ARRAYS = {"odd": np.arange(3, dtype=np.uint8), "large": np.arange(600_000, dtype=np.float32).reshape(-1, 4)}


def entries():
    return [("odd", ARRAYS["odd"]), ("large", ARRAYS["large"][:7]), ("large", ARRAYS["large"][7:])]


def assert_whole(file):
    np.testing.assert_equal(file.arrays, ARRAYS)
    assert [array.ctypes.data % 64 for array in file.arrays.values()] == [0, 0]


def test_any_damage_to_a_packed_file_is_noticed_and_mended(tmp_path):
    PackedFile(tmp_path, "weights", entries)
    assert_whole(PackedFile(tmp_path, "weights", lambda: pytest.fail("a whole file was made again")))
    (path,) = tmp_path.glob("*.packed")
    data = path.read_bytes()
    places = [0, 16, 64, len(data) - 1, len(data) - 20, len(data) - 40, *random.Random(0).sample(range(len(data)), 8)]
    flipped = [data[:place] + bytes([data[place] ^ 1]) + data[place + 1 :] for place in places]
    for damaged in [b"", data[:10], data[: len(data) // 2], data[:-1], data + b"\0", *flipped]:
        path.write_bytes(damaged)
        assert_whole(PackedFile(tmp_path, "weights", entries))
        assert path.read_bytes() == data


def test_a_packed_file_of_other_weights_is_not_used(tmp_path):
    PackedFile(tmp_path / "theirs", "weights", lambda: entries()[:1])
    assert_whole(PackedFile((tmp_path / "theirs").rename(tmp_path / "ours"), "weights", entries))


def test_weights_that_change_while_they_are_packed_leave_no_file(tmp_path):
    folder = write_files(tmp_path / "m", model_files(0))
    files = store.resolve(folder).files

    def save_meanwhile():
        yield from entries()
        write_files(folder, {"model.safetensors": b"new"})

    with pytest.raises(ModelLoadError, match="changed while"):
        PackedFile(files.cache_dir, "weights", save_meanwhile, files.reading)
    assert list(files.cache_dir.glob("*.pa*")) == []


def test_where_nothing_can_be_written_weights_are_packed_into_memory(tmp_path, caplog):
    write_files(tmp_path, {"a file": b""})
    assert_whole(PackedFile(tmp_path / "a file/cache", "weights", entries))
    assert "Packing into memory" in caplog.text


def safetensors_file(dtype, shape, num_bytes):
    header = json.dumps({"w": {"dtype": dtype, "shape": shape, "data_offsets": [0, num_bytes]}}).encode()
    return len(header).to_bytes(8, "little") + header + bytes(num_bytes)


@pytest.mark.parametrize(
    ("tensor", "kind", "message"),
    [
        (("F8_E5M2", [4], 4), UnsupportedError, "w is stored as F8_E5M2"),
        (("F4", [4], 2), UnsupportedError, "w is stored as F4"),
        (("F33", [1], 4), ModelLoadError, "is damaged"),
        (("F32", [2], 4), ModelLoadError, "is damaged"),
        (("F32", [1] * 100, 4), ModelLoadError, "is damaged"),
        (("F32", [0, 2**63], 0), ModelLoadError, "is damaged"),
        (("F32", [2**63, 0], 0), ModelLoadError, "is damaged"),
    ],
)
def test_an_odd_tensor_is_refused(tmp_path, tensor, kind, message):
    write_files(tmp_path, {"model.safetensors": safetensors_file(*tensor)})
    with pytest.raises(kind, match=message):
        TensorFiles(tmp_path).read("w")


@pytest.mark.parametrize("shape", [[], [0], [0, 3], [3, 0], [2, 3]])
def test_scalars_and_empty_tensors_are_read(tmp_path, shape):
    write_files(tmp_path, {"model.safetensors": safetensors_file("BF16", shape, 2 * int(np.prod(shape)))})
    assert TensorFiles(tmp_path).read("w").shape == tuple(shape)


@pytest.mark.parametrize(
    "weight_map", [None, [], {}, "a", {"w": 1}, {"w": ["a"]}, {"w": "../a"}, {"w": ""}, {"w": "\0"}, {"w": "a" * 5000}]
)
def test_an_odd_index_is_refused(tmp_path, weight_map):
    index = json.dumps({"weight_map": weight_map}).encode()
    write_files(tmp_path, {"m/model.safetensors.index.json": index, "a": b""})
    with pytest.raises(ModelLoadError, match=r"is (damaged|missing)"):
        TensorFiles(tmp_path / "m")
