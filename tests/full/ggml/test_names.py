"""A GGUF file need not be named as one."""

from openllm import LLM, store
from tests.support.gguf_files import VOCAB_SIZE, write_gguf
from tests.support.tiny import tiny_checkpoint


def test_a_file_as_ollama_stores_it(tmp_path):
    named = write_gguf(tiny_checkpoint(tmp_path / "tiny", "llama", vocab_size=VOCAB_SIZE), tmp_path / "m.gguf")
    blob = tmp_path / "sha256-abc123"
    blob.write_bytes(named.read_bytes())
    outputs = []
    for model_id in (named, blob, store.import_model(blob).tag):
        with LLM(model_id, backend="ggml", max_model_len=64, threads=1) as llm:
            outputs.append(llm.generate("ab", max_new_tokens=4, temperature=0).outputs[0].token_ids)
    assert outputs[0]
    assert outputs == [outputs[0]] * 3
