"""The GGUF reader against the `gguf` package's writer, and against files that are cut short, damaged or absurd."""

import os
import random
import struct
import time
import tracemalloc

import gguf
import numpy as np
import pytest

from openllm.store.contents import Stamp
from openllm.weights.gguf.file import GgufFile, read_bytes
from openllm.weights.gguf.header import Strings, read_header
from openllm_core.exceptions import ModelLoadError
from tests.support.gguf_files import finish, write_parts
from tools.fuzz.gguf_files import Contents, spoilt, stored, tiny_llama

NUMBERS = {"uint8": 255, "int8": -128, "uint16": 65535, "int16": -2, "uint32": 2**32 - 1, "int32": -3, "bool": True}
NUMBERS |= {"uint64": 2**64 - 1, "int64": -(2**63), "float32": 1e-5, "float64": 0.1}
SMALL = Contents({"a": 1, "b": ["x", "yz"], "c": np.arange(3), "d": "text"}, {"t": stored(np.ones((2, 32)), "Q8_0")})


@pytest.fixture
def file(tmp_path):
    return tmp_path / "model.gguf"


def refusal(file):
    """Whatever the file claims, it takes little memory to find out."""
    tracemalloc.start()
    try:
        with pytest.raises(ModelLoadError) as caught:
            GgufFile(file)
        assert tracemalloc.get_traced_memory()[1] < 2**23
    finally:
        tracemalloc.stop()
    assert str(file.parent) in str(caught.value)
    assert "\n" not in str(caught.value)
    return str(caught.value)


def start(num_tensors, num_keys, version=3):
    return b"GGUF" + struct.pack("<IQQ", version, num_tensors, num_keys)


def one_key(format, *numbers):
    return start(0, 1) + struct.pack(f"<Qc{format}", 1, b"k", *numbers)


def tensors(*places):
    """Each is a shape, a type and an offset."""
    return start(len(places), 0) + b"".join(
        struct.pack(f"<QBI{len(shape)}QIQ", 1, 97 + index, len(shape), *shape, kind, offset)
        for index, (shape, kind, offset) in enumerate(places)
    )


def test_it_reads_what_the_gguf_package_writes(file):
    writer, rng = gguf.GGUFWriter(file, "llama"), np.random.default_rng(0)
    writer.add_custom_alignment(256)
    for kind, number in NUMBERS.items():
        getattr(writer, f"add_{kind}")(kind, number)
    writer.add_array("words", words := ["", "é😀", "a\0b", "x" * 2**21])
    writer.add_array("floats", [0.5, -2.0])
    arrays = {"vector": rng.random(7, np.float32), "cube": rng.random((2, 3, 5)).astype(np.float16)}
    for name, array in arrays.items():
        writer.add_tensor(name, array)
    arrays["blocks"] = gguf.quantize(rng.random((3, 64), np.float32), gguf.GGMLQuantizationType.Q4_0)
    writer.add_tensor("blocks", arrays["blocks"], raw_dtype=gguf.GGMLQuantizationType.Q4_0)
    finish(writer)

    read = GgufFile(file)
    assert {kind: read.get(kind, type(number)) for kind, number in NUMBERS.items()} == NUMBERS
    assert list(read.get("words", Strings)) == words
    assert read.array("floats", of_floats=True).tolist() == [0.5, -2.0]
    assert [tensor.shape for tensor in read.tensors.values()] == [(7,), (2, 3, 5), (3, 64)]
    for name, tensor in read.tensors.items():
        assert read_bytes(tensor, 0, tensor.num_bytes).tobytes() == arrays[name].tobytes()


def test_a_file_that_is_cut_anywhere_is_refused(file):
    assert GgufFile(SMALL.write(file)).tensors
    for size in reversed(range(file.stat().st_size)):
        os.truncate(file, size)
        assert "is damaged" in refusal(file)


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (b"<html>", "does not begin as a GGUF file"),
        (start(0, 0, version=1), "version 1 of the format"),
        (start(0, 0, version=3 << 24), "big-endian"),
        (start(2**64 - 1, 0), "tensors, and has only"),
        (start(2**20, 0), "tensors, which no model has"),
        (start(0, 2**62), "keys, and has only"),
        (start(0, 2**20), "keys, which no model has"),
        (start(0, 1) + struct.pack("<Q", 2**29), "bytes for a string, which no model has"),
        (one_key("IQ", 8, 2**63), "bytes for a string, and has only"),
        (one_key("I", 13), "no type of the format's"),
        (one_key("IIQ", 9, 9, 1), "no type of the format's"),
        (one_key("IIQ", 9, 8, 2**26), "strings in 'k', which no model has"),
        (one_key("IIQQ", 9, 8, 2, 2**29), "header takes over 128 MiB"),
        (one_key("IIQQ", 9, 8, 2, 2**64 - 1), "ends within its header"),
        (one_key("IIQ", 9, 12, 2**26), "header takes over 128 MiB"),
        (start(0, 2), "the key '' twice"),
        (Contents({"general.alignment": 0}, {}).encode(), "not a power of two"),
        (Contents({"split.count": "2"}, {}).encode(), "'split.count' is not a whole number"),
        (tensors(((1,) * 5, 0, 0)), "has 5 axes"),
        (tensors(((2**63,) * 4, 0, 0)), "ends before its tensor 'a'"),
        (tensors(((8,), 0, 2**64 - 32)), "ends before its tensor 'a'"),
        (tensors(((8,), 0, 4)), "not aligned"),
        (tensors(((33,), 8, 0)), "not whole blocks"),
        (tensors(((9,), 0, 0), ((8,), 0, 32)), "'a' and 'b' overlap"),
        (tensors(((8,), 0, 0), ((8,), 0, 32)).replace(b"b", b"a"), "'a' comes twice"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_absurd_is_refused_even_in_a_file_with_room_for_it(data, words, file):
    file.write_bytes(data)
    os.truncate(file, 2**30)  # A hole, which takes no room on the disk.
    assert words in refusal(file)


@pytest.mark.parametrize("seed", range(4))
def test_a_spoilt_file_is_refused_or_has_tensors_that_lie_within_it(seed, file):
    rng, model, num_refused = random.Random(seed), tiny_llama("F16", has_merges=seed % 2), 0
    for _ in range(200):
        metadata = {key: [*value] if isinstance(value, list) else value for key, value in model.metadata.items()}
        file.write_bytes(spoilt(rng, Contents(metadata, dict(model.tensors))))
        try:
            header = read_header(file)
        except ModelLoadError as error:
            assert "\n" not in str(error)
            num_refused += 1
            continue
        for tensor in header.tensors:
            assert len(read_bytes(tensor, 0, tensor.num_bytes or 0)) == (tensor.num_bytes or 0)
    assert 10 < num_refused < 150


def test_a_file_that_shrinks_after_it_was_opened(file):
    (tensor,) = GgufFile(SMALL.write(file)).tensors.values()
    os.truncate(file, tensor.offset + 1)
    with pytest.raises(ModelLoadError, match="ends within its tensor 't'"):
        read_bytes(tensor, 0, tensor.num_bytes)


@pytest.mark.parametrize("ages", [(7200, 3600), (-1, -1)], ids=["long ago", "within one tick"])
def test_a_header_that_was_overwritten_is_read_again(ages, file, monkeypatch):
    now = time.time_ns()
    for number, seconds in enumerate(ages):
        monkeypatch.setattr(Stamp, "of", lambda _, age=seconds * 10**9: Stamp(0, 0, 0, 0, now - age))
        assert GgufFile(Contents({"a": number}, {}).write(file)).get("a", int) == number


def test_the_parts_of_a_split_file_hold_the_whole(file):
    model = tiny_llama()
    first, *others = write_parts(model, file)
    read = GgufFile(first)
    assert {tensor.file for tensor in read.tensors.values()} == {first, *others}
    found = {name: read_bytes(tensor, 0, tensor.num_bytes).tobytes() for name, tensor in read.tensors.items()}
    assert found == {name: tensor.data for name, tensor in model.tensors.items()}


def test_parts_that_are_missing_or_out_of_place_are_refused(file):
    first, second, third = write_parts(tiny_llama(), file)
    assert "give the one named *-00001-of-00003.gguf" in refusal(second)
    file.write_bytes(first.read_bytes())
    assert "is one of 3 parts" in refusal(file)
    third.write_bytes(second.read_bytes())
    assert f"{third} is damaged: it is not part 3 of 3" in refusal(first)
    Contents({"split.no": 2, "split.count": 3}, {}).write(third)
    assert "not its split.tensors.count" in refusal(first)
    second.unlink()
    assert f"Cannot read {second}" in refusal(first)
