"""launch.py, with the real venv and pip, on a miniature checkout and a folder of empty wheels in place of an index."""

import json
import os
import shutil
import sys
import zipfile

import pytest

from tests.support.checkout import ROOT, run

ON_LINUX = sys.platform == "linux"
NEWEST_TORCH = "2.99.0"
PYPROJECT = '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]\n'
BACKEND = """
import glob, shutil

def build_editable(wheel_directory, config_settings=None, metadata_directory=None):
    (name,) = glob.glob("*.whl")
    shutil.copy(name, wheel_directory)
    return name
"""
REPORTER = """
import importlib.metadata, json, sys

versions = {d.name: d.version for d in importlib.metadata.distributions()}
print(json.dumps({"module": __spec__.name, "args": sys.argv[1:], **versions}))
sys.exit(7 if "fail" in sys.argv else 0)
"""


def make_wheel(folder, name, version, metadata=""):
    folder.mkdir(parents=True, exist_ok=True)
    module = name.replace("-", "_")
    info = f"{module}-{version}.dist-info"
    with zipfile.ZipFile(folder / f"{module}-{version}-py3-none-any.whl", "w") as wheel:
        wheel.writestr(f"{module}.py", REPORTER)
        wheel.writestr(f"{info}/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n{metadata}")
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr(f"{info}/RECORD", "")


@pytest.fixture
def index(tmp_path, monkeypatch):
    folder = tmp_path / "index"
    for name in "openllm", "openllm-core", "openllm-client", "pytest", "vllm":
        make_wheel(folder, name, "99")
    for version in "2.13.0", NEWEST_TORCH:
        make_wheel(folder, "torch", version)
    for name in [name for name in os.environ if name.startswith(("PIP_", "PYTHONPATH"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)
    monkeypatch.setenv("PIP_NO_INDEX", "1")  # It outranks --index-url, so no test reaches the network.
    monkeypatch.setenv("PIP_FIND_LINKS", folder.as_uri())
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    return folder


@pytest.fixture
def checkout(tmp_path, index):
    root = tmp_path / "my checkout"
    make_wheel(root / "openllm-core", "openllm-core", "1.0.0")
    make_wheel(root / "openllm-client", "openllm-client", "1.0.0", "Requires-Dist: openllm-core\n")
    metadata = "".join(f"Requires-Dist: {name}\n" for name in ("openllm-core", "openllm-client", "torch"))
    metadata += "Provides-Extra: vllm\nRequires-Dist: vllm; extra == 'vllm'\n"
    make_wheel(root / "openllm-python", "openllm", "1.0.0", metadata)
    for package in root.iterdir():
        (package / "pyproject.toml").write_text(PYPROJECT)
        (package / "backend.py").write_text(BACKEND)
    (root / "requirements-dev.txt").write_text("torch==2.13.0\npytest\n")
    shutil.copy(ROOT / "launch.py", root)
    return root


def launch(checkout, *args, status=0):
    """What the command saw, and what the launcher said. Standard output must be the command's alone."""
    done = run(sys.executable, checkout / "launch.py", *args, status=status, cwd=checkout.parent)
    return json.loads(done.stdout or "null"), done.stderr


def test_it_sets_up_once_with_our_packages_and_the_cpu_torch(checkout, index):
    make_wheel(index, "torch", "2.13.0+cpu")
    seen, _ = launch(checkout, "start", "a model")
    assert (seen["module"], seen["args"]) == ("openllm", ["start", "a model"])
    assert [seen[name] for name in ("openllm", "openllm-core", "openllm-client")] == ["1.0.0"] * 3
    assert seen["torch"] == ("2.13.0+cpu" if ON_LINUX else NEWEST_TORCH)
    assert "pytest" not in seen

    assert launch(checkout, "fail", status=7)[1] == ""

    # A set-up that fails is not taken for done.
    (checkout / "requirements-dev.txt").write_text("torch==2.13.0\npytest\nlate\n")
    assert "pip could not install" in launch(checkout, "test", status=1)[1]
    make_wheel(index, "late", "1")
    seen, _ = launch(checkout, "test", "-x")
    assert (seen["module"], seen["args"], seen["torch"], seen["late"]) == ("pytest", ["-x"], "2.13.0+cpu", "1")
    assert launch(checkout, "test")[1] == launch(checkout, "models")[1] == ""


def test_with_no_cpu_build_it_says_so_and_later_keeps_that_torch(checkout, index):
    seen, said = launch(checkout, "start")
    assert seen["torch"] == NEWEST_TORCH
    assert ("No CPU build" in said) == ON_LINUX

    make_wheel(index, "torch", "2.13.0+cpu")
    (checkout / "openllm-core/pyproject.toml").write_text(PYPROJECT + "# changed\n")
    seen, said = launch(checkout, "start")
    assert "Setting up" in said
    assert seen["torch"] == NEWEST_TORCH


def test_a_gpu_gets_the_cuda_build_in_an_environment_of_its_own(checkout, index, tmp_path, monkeypatch):
    make_wheel(index, "torch", "2.13.0+cpu")
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 'GPU 0: Some card (UUID: GPU-0)'\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    seen, _ = launch(checkout, "start")
    assert (checkout / ".venv-gpu").exists() == ("vllm" in seen) == ON_LINUX
    assert seen["torch"] == NEWEST_TORCH


def test_help_installs_nothing(checkout):
    assert "launch.py start" in run(sys.executable, checkout / "launch.py").stdout
    assert not list(checkout.glob(".venv*"))
