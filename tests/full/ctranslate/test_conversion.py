"""A conversion is a cache."""

import pytest

from openllm import store
from openllm.backends.ctranslate import converter
from openllm.backends.ctranslate.conversion import converted
from openllm_core.exceptions import ModelLoadError
from tests.support.store import read_files
from tests.support.tiny import tiny_checkpoint


@pytest.mark.parametrize("name", ["model.bin", "config.json", "openllm.json", "checksum"])
def test_a_damaged_conversion_is_made_again(tiny, name):
    files = store.resolve(tiny("llama")).files
    folder, facts = converted(files, False)
    whole, inode = (folder / name).read_bytes(), (folder / name).stat().st_ino
    assert (converted(files, False), (folder / name).stat().st_ino) == ((folder, facts), inode)
    (folder / name).write_bytes(whole[:-9] + bytes([whole[-9] ^ 1]) + whole[-8:])
    assert (converted(files, False), (folder / name).read_bytes()) == ((folder, facts), whole)


def test_weights_that_change_while_they_are_converted_leave_no_conversion(tiny, monkeypatch):
    files, convert = store.resolve(tiny("llama")).files, converter.convert

    def save_then_convert(checkpoint, *arguments):
        tiny_checkpoint(checkpoint, "llama", seed=1)
        return convert(checkpoint, *arguments)

    monkeypatch.setattr(converter, "convert", save_then_convert)
    with pytest.raises(ModelLoadError, match="changed while"):
        converted(files, False)
    assert not any(read_files(files.cache_dir).values())
