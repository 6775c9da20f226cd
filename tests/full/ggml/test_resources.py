"""What a served GGUF model holds on to: its file, its memory and the GPU."""

import platform

import attrs
import llama_cpp
import psutil
import pytest

from openllm.backends import gpu_support, load_backend
from openllm.backends.ggml import runner
from openllm.machine.devices import detect_machine
from openllm.server.config import ServiceSettings
from openllm_core.backend import Constraint, ModelFiles, ModelSpec
from openllm_core.engine_config import EngineConfig
from openllm_core.exceptions import GpuNotAvailableError, ModelLoadError
from tests.support.backends import complete, generate, open_backend, outputs_of, request
from tests.support.gguf_files import VOCAB_SIZE, write_gguf
from tests.support.tiny import tiny_checkpoint

RECURRENT = {
    "mamba": ({"intermediate_size": 128}, 2 * 4 * 128 * (3 + 16)),
    "lfm2": (
        {"layer_types": ["conv", "full_attention"], "conv_L_cache": 9, "block_auto_adjust_ff_dim": False},
        4 * 64 * 8,
    ),
}
"""The settings, and the bytes of one sequence's state in float32."""


def tiny_gguf(folder, name, **options):
    return write_gguf(tiny_checkpoint(folder, name, vocab_size=VOCAB_SIZE, **options), folder / "model.gguf")


def test_overwriting_the_file_changes_no_answer(tmp_path):
    file, constraint = tiny_gguf(tmp_path, "llama"), Constraint("regex", "ab [ab]{4}")
    spec = ModelSpec(files=ModelFiles(file, tmp_path / "cache"), engine=EngineConfig(threads=1))
    stored = load_backend("ggml", spec)
    expected = [complete(stored, [5, 6, 7]), complete(stored, [5], constraint=constraint)]
    stored.close()

    copy = tmp_path / "copy.gguf"
    copy.write_bytes(file.read_bytes())
    backend = load_backend("ggml", attrs.evolve(spec, files=ModelFiles(copy, tmp_path / "cache", may_change=True)))
    assert backend.model.n_vocab() == VOCAB_SIZE
    assert str(copy) not in {each.path for each in psutil.Process().memory_maps()}
    copy.write_bytes(b"")
    assert [complete(backend, [5, 6, 7]), complete(backend, [5], constraint=constraint)] == expected


@pytest.mark.parametrize("name", RECURRENT)
def test_recurrent_states_lie_inside_the_budget(name, tmp_path, monkeypatch):
    options, state_bytes = RECURRENT[name]
    file, sizes = tiny_gguf(tmp_path, name, **options), []
    measured = runner.GgmlRunner(file, EngineConfig(threads=1))
    assert measured.state_bytes == pytest.approx(state_bytes, abs=200)

    real = runner.Context
    monkeypatch.setattr(runner, "Context", lambda *args, **size: sizes.append(size) or real(*args, **size))
    budget = 20 * state_bytes
    backend = open_backend(file, tmp_path, name="ggml", kv_cache_size=budget, threads=1)
    num_slots, num_cells = sizes[-1]["num_slots"], sizes[-1]["num_cells"]
    assert 1 < num_slots <= 10
    assert num_slots * state_bytes + num_cells // 16 * measured.block_bytes <= budget
    crowd = generate(backend, *[request([5, 6, 7], max_new_tokens=3)] * 15)
    assert list(map(outputs_of, crowd)) == [complete(backend, [5, 6, 7], max_new_tokens=3)] * 15
    with pytest.raises(ModelLoadError, match="raise kv_cache_size"):
        open_backend(file, tmp_path, name="ggml", kv_cache_size=state_bytes, threads=1)


def test_metal_is_a_gpu(monkeypatch):
    monkeypatch.setattr(platform, "system", lambda: "Darwin")
    monkeypatch.setattr(platform, "machine", lambda: "arm64")
    monkeypatch.setattr(llama_cpp, "llama_supports_gpu_offload", lambda: True)
    assert [gpu_support.choose_gpus("ggml", device) for device in ([], ["all"], ["0"], ["cpu"])] == [[0], [0], [0], []]
    assert gpu_support.choose_gpus("pt", []) == []


def test_a_build_for_the_cpu_gets_one_worker_however_many_gpus_there_are(monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr("openllm.machine.devices._count_nvidia_gpus", lambda: 4)
    (placement,) = ServiceSettings.of(model_id="org/model:Q4_0").placements(detect_machine())
    assert not placement.gpus
    with pytest.raises(GpuNotAvailableError, match="CMAKE_ARGS"):
        gpu_support.choose_gpus("ggml", ["1"])
