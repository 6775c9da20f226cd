"""The context of a GGUF file whose config had YaRN added."""

import pytest

from tests.support.backends import generate, open_backend, request
from tests.support.gguf_files import VOCAB_SIZE, write_gguf
from tests.support.tiny import tiny_checkpoint


@pytest.mark.parametrize(("kind", "original", "length"), [("yarn", 32, 128), ("yarn", 8, 40), ("linear", 32, 40)])
def test_yarn_stretches_the_context(kind, original, length, tmp_path):
    folder = tiny_checkpoint(tmp_path / "model", "qwen2", vocab_size=VOCAB_SIZE, max_position_embeddings=40)
    scaling = {"type": kind, "factor": 4.0, "original_context_length": original}
    metadata = {f"qwen2.rope.scaling.{name}": value for name, value in scaling.items()}
    file = write_gguf(folder, tmp_path / "m.gguf", metadata=metadata)
    backend = open_backend(file, tmp_path / "cache", name="ggml", threads=1)
    (events,) = generate(backend, request(list(range(3, length)), max_new_tokens=1))
    backend.close()
    assert backend.context_length == length
    assert events[-1].finish_reason in ("length", "stop")
