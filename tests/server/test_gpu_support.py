"""GPUs that are there, and what can use them. Only the hardware is made up."""

import logging
import shlex
import sys
from types import SimpleNamespace

import pytest
import torch

from openllm import LLM
from openllm.backends import gpu_support
from openllm.embedding import Embedder
from openllm.machine.devices import Machine, Placement, detect_machine
from openllm.runners.pytorch.devices import gpu_allowance, usable_gpus
from openllm.server.config import ServiceSettings
from openllm.server.ray.shares import share_machine
from openllm.testing import run_server
from openllm_core import resources
from openllm_core.backend import ModelFiles
from openllm_core.engine_config import EngineConfig
from openllm_core.exceptions import GpuNotAvailableError
from openllm_core.imports import pip_install
from tests.support.checkout import run
from tests.support.models import MINILM, SMOLLM, checkpoint
from tests.support.tiny import tiny_checkpoint

GIB = 2**30
FOUR_GPUS = """
import pynvml
pynvml.nvmlInit = pynvml.nvmlShutdown = lambda: None
pynvml.nvmlDeviceGetCount = lambda: 4
"""


@pytest.fixture(autouse=True)
def no_variables(monkeypatch):
    for name in ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"):
        monkeypatch.delenv(name, raising=False)
    gpu_support._ask_in_child.cache_clear()


@pytest.fixture(params=["nvidia", "amd"])
def gpus(request, monkeypatch):
    """Four, of no use to the tests' torch, which is built for the CPU."""
    for vendor in ("nvidia", "amd"):
        monkeypatch.setattr(
            f"openllm.machine.devices._count_{vendor}_gpus", lambda found=vendor == request.param: 4 * found
        )


@pytest.fixture
def gpus_for_children(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(FOUR_GPUS)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return str(tiny_checkpoint(tmp_path_factory.mktemp("llama"), "llama", tokenizer=SMOLLM))


@pytest.mark.parametrize("device", [{}, {"device": "all"}], ids=str)
def test_workers_are_counted_and_placed_as_on_a_cpu(gpus, device):
    assert ServiceSettings.of(**device).placements(detect_machine()) == [Placement()]
    replicas = share_machine(ServiceSettings.of(replicas=1, **device), detect_machine())
    assert replicas == [Placement()]


def test_a_gpu_that_was_named_is_refused_with_the_reason(gpus, folder):
    with pytest.raises(GpuNotAvailableError, match=r"--device 1, since torch .* was not built for"):
        ServiceSettings.of(device="1").placements(detect_machine())
    with pytest.raises(GpuNotAvailableError, match=r"--device 1, since torch .* was not built for"):
        LLM(folder, device="1").load()


@pytest.mark.parametrize("device", [{}, {"device": "all"}], ids=str)
def test_the_library_takes_the_fused_path_and_says_why(gpus, device, folder, caplog):
    with caplog.at_level(logging.INFO, "openllm"), LLM(folder, threads=1, **device) as llm:
        llm.load()
    assert "on the fused runner" in caplog.text
    assert "Running on the CPU and not on the GPU, since torch" in caplog.text


def test_an_embedder_does_too(gpus, caplog, tmp_path):
    embedder = Embedder(ModelFiles(checkpoint(MINILM), tmp_path), engine=EngineConfig(threads=1, device="all"))
    assert embedder.num_dimensions == 384
    assert "Running on the CPU and not on the GPU, since torch" in caplog.text


def test_the_server_does_too(gpus_for_children, folder, monkeypatch, capfd):
    monkeypatch.setattr("openllm.machine.devices._count_nvidia_gpus", lambda: 4)
    with run_server(folder, threads=1) as client:
        assert client.health()
    log = capfd.readouterr().err
    assert log.count("on the fused runner") == log.count("Running on the CPU and not on the GPU, since torch") == 1


def test_vllm_is_no_default_on_such_a_gpu(gpus, tmp_path, monkeypatch):
    (tmp_path / "vllm.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr("openllm_core.configuration.local_resource", lambda: "amd.com/gpu")
    assert LLM("org/llama").backend == "pt"


def test_the_supervisor_asks_a_cuda_build_without_importing_it(gpus_for_children):
    code = """
import sys
from openllm.backends import gpu_support
from openllm.server.process.launch import ServiceSettings, detect_machine
assert gpu_support._torch_build()[0].endswith("+cpu")
gpu_support._torch_build = lambda: ("2.13.0", "13.0", None)
print(len(detect_machine().gpus), len(ServiceSettings.of().placements(detect_machine())))
print(*{"numba", "torch", "transformers"} & sys.modules.keys())
"""
    assert run(sys.executable, "-c", code).stdout.split() == ["4", "1"]


def test_workers_get_only_the_gpus_that_can_be_used(gpus, monkeypatch):
    monkeypatch.setattr(gpu_support, "_ask_in_child", lambda *_: gpu_support.Support([0, 2], "it is so"))
    assert [placement.gpus for placement in ServiceSettings.of().placements(detect_machine())] == [("0",), ("2",)]


@pytest.mark.parametrize(
    ("build", "built_for", "cards", "usable"),
    [
        ("hip", ["gfx942", "gfx1100"], [{"gcnArchName": "gfx1036"}, {"gcnArchName": "gfx942:sramecc+:xnack-"}], [1]),
        ("cuda", ["sm_75", "sm_86", "sm_90a"], [(6, 1), (8, 9), (9, 0), (12, 0)], [1, 2]),
        ("cuda", ["sm_75", "compute_120"], [(10, 0), (12, 1), (13, 0)], [1, 2]),
    ],
)
def test_torch_uses_only_gpus_that_it_has_kernels_for(build, built_for, cards, usable, monkeypatch):
    cards = [card if build == "hip" else {"major": card[0], "minor": card[1]} for card in cards]
    monkeypatch.setattr(torch.version, build, "7.0")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: built_for)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: len(cards))
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: SimpleNamespace(uuid=index, **cards[index]))
    assert usable_gpus() == usable


@pytest.mark.parametrize(
    ("others", "own", "expected"),
    [(0, 0, 35), (36, 0, 35), (0, 10, 25), (36, 10, 25), (70, 0, 9)],
    ids=["first", "second", "first, loaded", "second, loaded", "crowded"],
)
def test_two_workers_get_half_of_a_gpu_each(others, own, expected, monkeypatch):
    settings = ServiceSettings.of(workers_per_resource=2)
    _, placement = settings.placements(Machine(cores=(0,), num_cpus=1, gpus=("0",)))
    engine = EngineConfig(**settings.llm_keywords(placement))
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: ((80 - others - own) * GIB, 80 * GIB))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda _: own * GIB)
    assert gpu_allowance([0], engine) == {0: expected * GIB}


@pytest.mark.parametrize(
    ("files", "resource"),
    [
        (["dev/dxg", "wsl/libcuda.so.1"], "nvidia.com/gpu"),
        (["dev/dxg"], "nvidia.com/gpu"),
        (["dev/dxg", "wsl/libd3d12.so"], "cpu"),
    ],
    ids=["WSL", "a container in it", "Intel's graphics"],
)
def test_a_gpu_under_wsl_counts(files, resource, tmp_path, monkeypatch):
    for file in map(tmp_path.joinpath, files):
        file.parent.mkdir(exist_ok=True)
        file.touch()
    monkeypatch.setattr(resources, "_DEV", tmp_path / "dev")
    monkeypatch.setattr(resources, "_WSL_LIBRARIES", tmp_path / "wsl")
    assert resources.local_resource() == resource


def test_advice_names_this_environments_pip(monkeypatch):
    assert sys.prefix in run(*shlex.split(pip_install())[:-1], "--version").stdout
    monkeypatch.setattr(sys, "executable", "/my checkout/.venv/bin/python")
    assert pip_install("peft>=0.22") == '"/my checkout/.venv/bin/python" -m pip install "peft>=0.22"'
    monkeypatch.setitem(sys.modules, "pip", None)
    assert pip_install("peft") == 'uv pip install --python "/my checkout/.venv/bin/python" peft'
