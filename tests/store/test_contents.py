"""Files are known by their bytes, and large ones are not read again without need."""

import os

import pytest

from openllm import store
from openllm.store import contents
from tests.support.store import model_files, weights, write_files


@pytest.fixture
def hashed(monkeypatch):
    """The files that are hashed, where every file counts as large and as written long ago."""
    hashed, hash_file = [], contents.hash_file
    monkeypatch.setattr(contents, "hash_file", lambda file: hashed.append(file) or hash_file(file))
    monkeypatch.setattr(contents, "_LARGE_BYTES", 0)
    monkeypatch.setattr(contents, "_COARSEST_CLOCK", 0)
    return hashed


def digest_in_a_new_process(file):
    contents._known.clear()
    return contents.digest_of(file)


def test_a_large_file_is_hashed_once_until_it_is_written_to(tmp_path, hashed):
    file = write_files(tmp_path, {"w": weights(0)}) / "w"
    os.utime(file, (1, 1))
    before, stamp = digest_in_a_new_process(file), contents.Stamp.of(file)
    assert (digest_in_a_new_process(file), hashed) == (before, [file])
    while contents.Stamp.of(file) == stamp:  # until the file system's clock has ticked
        file.write_bytes(weights(1))
        os.utime(file, (1, 1))
    assert contents.digest_of(file) != before


def test_a_damaged_note_of_a_hash_is_not_believed(tmp_path, home, hashed):
    file = write_files(tmp_path, {"w": weights(0)}) / "w"
    digest = digest_in_a_new_process(file)
    (note,) = home.glob("openllm/digests-v1/*")
    for damaged in (b"", b"\xff", b"x" + note.read_bytes()[1:]):
        note.write_bytes(damaged)
        assert digest_in_a_new_process(file) == digest


def test_the_next_image_may_have_the_same_inodes_and_times(tmp_path, hashed, monkeypatch):
    monkeypatch.setattr(contents.Stamp, "of", lambda file: contents.Stamp(1, 2, 300_000, 10**9, 10**9))
    digests = {digest_in_a_new_process(write_files(tmp_path, {"w": weights(seed)}) / "w") for seed in (0, 1)}
    assert len(digests) == 2


@pytest.mark.parametrize("change", ["written", "written and put back", "deleted", "template added"])
def test_a_change_while_files_are_read_is_noticed(tmp_path, change):
    folder = write_files(tmp_path / "m", model_files(0))
    os.utime(folder / "model.safetensors", (1, 1))

    def read():
        with store.resolve(folder).files.reading():
            if change == "deleted":
                (folder / "model.safetensors").unlink()
            else:
                write_files(folder, {"chat_template.jinja": b"t"} if "added" in change else model_files(1))
            if change == "written and put back":
                write_files(folder, model_files(0))

    with pytest.raises(contents.ModelChangedError, match=f"The files of {folder} changed"):
        read()
