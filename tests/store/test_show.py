"""`openllm show`: against what the loader then does, and against a hub from which it must take no weights."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from openllm import LLM, ModelLoadError, UnsupportedError, store
from openllm.cli.failures import run_reporting_failures
from openllm.cli.program import program
from openllm.engine.cache.needs import blocks_for, blocks_needed
from openllm.forecast import forecast as forecasting
from openllm.forecast.forecast import forecast
from openllm.machine.speed import arithmetic_speed, memory_bandwidth
from openllm.models.reading import read_architecture
from openllm.runners.choose import choose_runner
from openllm.store.hub import Repository
from openllm.weights.folder import FolderCheckpoint
from openllm.weights.gguf.file import GgufFile, read_bytes
from openllm_core.backend import ModelSpec
from openllm_core.engine_config import EngineConfig
from tests.support.models import MINILM, RERANKER, checkpoint
from tests.support.ollama import pull_into, weights
from tests.support.quantized import quantize_checkpoint
from tests.support.store import read_files
from tests.support.tiny import tiny_checkpoint
from tools.bench.limits import bytes_per_token
from tools.fuzz.gguf_files import Contents, stored, tiny_llama

GB = 10**9
WIDE = {"hidden_size": 256, "intermediate_size": 512, "head_dim": 64, "vocab_size": 1024, "dtype": "bfloat16"}
"""As in real models, no matrix is padded."""
LLAMA_8B = {"model_type": "llama", "vocab_size": 128256, "hidden_size": 4096, "intermediate_size": 14336}
LLAMA_8B |= {"num_hidden_layers": 32, "num_attention_heads": 32, "num_key_value_heads": 8}
LLAMA_8B |= {"max_position_embeddings": 131072, "torch_dtype": "bfloat16"}


@pytest.fixture(autouse=True)
def machine(monkeypatch):
    """One that reads 20 GB/s. The result sets its free memory."""
    monkeypatch.setattr(forecasting, "memory_bandwidth", lambda num_threads: 20 * GB)
    monkeypatch.setattr(forecasting, "arithmetic_speed", lambda num_threads: 100 * GB)
    monkeypatch.setenv("OPENLLM_DEVICE", "cpu")

    def set_free(num_bytes):
        monkeypatch.setattr("openllm.machine.memory.memory_room", lambda: num_bytes)

    return set_free


def load(model, **settings):
    spec = ModelSpec(files=store.resolve(model).files, engine=EngineConfig(threads=1, device="cpu", **settings))
    return choose_runner(spec, {})


def packed_bytes(runner):
    return sum(array.nbytes for array in runner.weights.arrays.values())


@pytest.mark.parametrize(
    ("architecture", "settings"),
    [("llama", {"tie_word_embeddings": True}), ("qwen3", {"dtype": "float32"}), ("mixtral", {"num_local_experts": 6})],
)
def test_the_sizes_are_those_that_get_packed(tmp_path, architecture, settings):
    path = tiny_checkpoint(tmp_path / "model", architecture, **WIDE | settings)
    found = forecast(str(path))
    assert (found.runner, [each.name for each in found.choices]) == ("fused", ["default", "int8", "int4"])
    for choice, quantize in zip(found.choices, (None, "int8", "int4"), strict=True):
        runner = load(path, quantize=quantize).runner
        active = bytes_per_token(read_architecture(FolderCheckpoint(path).config), runner.weights)
        assert choice.weight_bytes == pytest.approx(packed_bytes(runner), rel=0.02), choice.name
        assert choice.active_bytes == pytest.approx(active, rel=0.02), choice.name
        assert choice.tokens_per_s == pytest.approx(0.8 * 20 * GB / active, rel=0.02)
    (short,), (long,) = (forecast(str(path), max_model_len=n).choices[0].needed_bytes.values() for n in (64, 512))
    few, many = (blocks_needed(runner.cache_needs, blocks_for(n)) for n in (64, 512))
    assert long - short == (many - few) * runner.block_bytes


def test_a_checkpoint_that_comes_quantised_has_one_size(tmp_path):
    source = tiny_checkpoint(tmp_path / "source", "llama", **WIDE | {"dtype": "float32"})
    path, _ = quantize_checkpoint(source, tmp_path / "made", "gptq", bits=4, group_size=64)
    (choice,) = forecast(str(path), dtype="float16").choices
    assert choice.name == "gptq"
    assert choice.weight_bytes == pytest.approx(packed_bytes(load(path, dtype="float16").runner), rel=0.02)


@pytest.mark.parametrize(("architecture", "runner"), [("gpt_neox", "paged"), ("t5", "plain")])
def test_it_names_the_runner_and_the_reason_that_the_loader_then_gives(tmp_path, hub, architecture, runner):
    path = tiny_checkpoint(tmp_path / "model", architecture)
    hub.add("org/model", read_files(path))
    found, chosen = forecast("org/model"), load(path)
    assert (found.runner, found.reason) == (chosen.name, chosen.reason)
    assert chosen.name == runner
    assert found.choices[0].weight_bytes == pytest.approx(chosen.model.get_memory_footprint(), rel=0.01)
    assert found.download_bytes == (path / "model.safetensors").stat().st_size
    assert all(name.endswith("config.json") for name, _ in hub.downloads)
    assert store.list_models() == []
    with pytest.raises(UnsupportedError, match="fused runner cannot run"):
        forecast("org/model", runner="fused")


def test_what_fits_follows_the_free_memory(hub, machine, capsys):
    hub.add("org/large", {"config.json": json.dumps(LLAMA_8B).encode(), "model.safetensors": b"weights"})
    hub.claimed_size = 16 * GB
    machine(6 * GB)
    found = forecast("org/large")
    assert (found.download_bytes, round(found.num_weights / GB, 2)) == (16 * GB, 8.03)
    assert [each.fits for each in found.choices] == ["no", "no", "barely"]
    assert found.choices[0].needed_bytes[32768] - found.choices[0].needed_bytes[8192] == 24576 * 2**17
    machine(12 * GB)  # The whole context takes 17 GB.
    fits = [forecast("org/large", quantize="int4", kv_cache_size=size).choices[0].fits for size in ("1GB", "20GB")]
    assert fits == ["shorter context", "barely"]
    machine(6 * GB)

    assert run_reporting_failures(program, ["show", "org/large", "--max-model-len", "4096"]) == 0
    printed = capsys.readouterr().out
    assert all(text in printed for text in ("16 GB to download", "the fused runner", "AT 4,096", "estimates"))
    assert run_reporting_failures(program, ["show", "org/large", "-o", "json"]) == 0
    assert json.loads(capsys.readouterr().out)["choices"][2]["longest_context"] == found.choices[2].longest_context
    assert run_reporting_failures(program, ["show", "org/large", "-o", "porcelain", "--quantize", "int8"]) == 0
    assert capsys.readouterr().out == f"int8\t{found.choices[1].weight_bytes}\tno\t0\t\n"
    assert hub.downloads == [("config.json", 0)]


def test_its_verdict_is_the_loaders(tmp_path, machine, caplog):
    path = tiny_checkpoint(tmp_path / "model", "mixtral", **WIDE, num_local_experts=8)
    active = forecast(str(path)).choices[0].active_bytes

    def choice(**settings):
        return forecast(str(path), **settings).choices[0]

    assert choice().fits == "yes"
    assert (choice(kv_cache_size="256KiB").fits, choice(kv_cache_size="256KiB").longest_context) == (
        "shorter context",
        256,
    )
    machine(active)
    assert (choice().fits, choice().tokens_per_s) == ("experts on disk", None)
    load(path)
    assert "experts are read from disk" in caplog.text
    machine(active - 1)
    assert choice().fits == "no"
    with pytest.raises(ModelLoadError, match="of memory"):
        load(path)


def test_of_a_gguf_repository_it_reads_one_header(tmp_path, hub):
    small, large = tiny_llama("Q4_0"), tiny_llama("Q8_0")
    padding = bytes(2**21)  # The header is read a mebibyte at a time, and the hub breaks off after the first.
    files = {"tiny-Q4_K_M.gguf": small.encode() + padding, "tiny-Q8_0.gguf": large.encode() + 2 * padding}
    sha = hub.add("org/tiny-GGUF", files | {"mmproj-F16.gguf": b"", "tiny-F16-00001-of-00002.gguf": b""})
    hub.cut_at = 3 * 2**19
    found = forecast("org/tiny-GGUF")
    assert (found.runner, [each.name for each in found.choices]) == ("fused", ["Q4_K_M", "Q8_0"])
    assert found.choices[0].weight_bytes == forecast(str(small.write(tmp_path / "x.gguf"))).choices[0].weight_bytes
    assert hub.downloads == [("tiny-Q4_K_M.gguf", 0)]
    (choice,) = forecast("org/tiny-GGUF:Q8_0").choices
    assert choice.weight_bytes == pytest.approx(packed_bytes(load(large.write(tmp_path / "y.gguf")).runner), rel=0.1)

    # Some configs take in a small tensor, such as the factors of RoPE.
    hub.cut_at, remote = None, Repository("org/tiny-GGUF", sha).open
    *_, (name, tensor) = GgufFile(Path("tiny-Q8_0.gguf"), remote).tensors.items()
    assert read_bytes(tensor, 4, 64).tobytes() == large.tensors[name].data[4:64]


def test_a_gguf_file_that_needs_llama_cpp(hub):
    sizes = {"block_count": 2, "context_length": 4096, "embedding_length": 64, "attention.head_count": 4}
    metadata = {"general.architecture": "falcon", **{f"falcon.{key}": value for key, value in sizes.items()}}
    data = Contents(metadata, {"token_embd.weight": stored(np.ones((32, 64)))}).encode()
    hub.add("org/falcon-GGUF", {"falcon.gguf": data})
    found = forecast("org/falcon-GGUF")
    assert (found.backend, found.runner, found.reason) == ("ggml", None, "not fused: its architecture is 'falcon'")
    (choice,) = found.choices
    assert (choice.weight_bytes, choice.needed_bytes[4096] - choice.needed_bytes[2048]) == (len(data), 2048 * 512)
    with pytest.raises(UnsupportedError, match="use --backend ggml"):
        forecast("org/falcon-GGUF", backend="pt")


def test_ollamas_names_and_stored_tags(tmp_path, monkeypatch):
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path / "ollama"))
    pull_into(tmp_path / "ollama", model=weights(template=None), params={"num_ctx": 20})
    found = forecast("ollama:tiny")
    assert (found.runner, found.context_length, found.download_bytes) == ("fused", 20, 0)
    assert "--chat-template" in found.notes[0]
    tag = store.import_model("ollama:tiny").tag
    shutil.rmtree(tmp_path / "ollama")
    assert forecast(tag).choices == found.choices


@pytest.mark.parametrize(("model", "kind", "length"), [(MINILM, "embeds", 256), (RERANKER, "reranks", 512)])
def test_embedders_and_rerankers(model, kind, length):
    found = forecast(str(checkpoint(model)))
    assert (found.kind, found.context_length, found.runner) == (kind, length, "fused")
    assert [choice.name for choice in found.choices] == ["default", "int8"]
    for choice, quantize in zip(found.choices, (None, "int8"), strict=True):
        with LLM(checkpoint(model), quantize=quantize) as llm:
            llm.load()
        (packed,) = store.resolve(str(checkpoint(model))).files.cache_dir.glob(f"*{quantize or 'whole'}*.packed")
        assert choice.weight_bytes == pytest.approx(packed.stat().st_size, rel=0.01)
        assert choice.tokens_per_s == found.prompt_tokens_per_s
    (choice,) = forecast(str(checkpoint(model)), runner="plain").choices
    assert choice.weight_bytes == pytest.approx((checkpoint(model) / "model.safetensors").stat().st_size, rel=0.01)
    with pytest.raises(UnsupportedError, match="only to int8"):
        forecast(str(checkpoint(model)), quantize="int4")


def test_the_measurements_give_speeds_even_in_little_memory(machine):
    machine(2**22)
    assert 0 < memory_bandwidth(2) < np.inf
    assert 0 < arithmetic_speed(1) < np.inf
