"""The product installs and runs with no checkout, and with no index from which to take another project's packages.

The new environments borrow this one's third-party packages. tests/full/install does without.
"""

import shutil
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest

from tests.support.checkout import FOLDERS, ROOT, commit_copy, run, scripts_of
from tests.support.models import SMOLLM, STORY_GREEDY, STORY_PROMPT, checkpoint

PIP_INSTALL = ["-m", "pip", "install", "--no-index", "--no-build-isolation", "--no-cache-dir", "--no-compile"]
WHERE = "import importlib, sys; [print(importlib.import_module(name).__file__) for name in sys.argv[1:]]"
SERVE = """
import sys
from openllm.testing import run_server

with run_server(sys.argv[1]) as client:
    print(repr(client.query(sys.argv[2], max_new_tokens=12, temperature=0)))
"""


@pytest.fixture(scope="module")
def wheels(tmp_path_factory):
    """Built from the source distributions, so those are tested too."""
    folder = tmp_path_factory.mktemp("dist")
    for name in FOLDERS.values():
        run(sys.executable, "-m", "build", "--no-isolation", "--skip-dependency-check", "-o", folder, ROOT / name)
    return {path.name.split("-")[0]: path for path in folder.glob("*.whl")}


@pytest.fixture
def scripts(tmp_path, monkeypatch):
    """The commands of a new environment, with the working directory outside the checkout."""
    venv.create(folder := tmp_path / "venv", symlinks=sys.platform != "win32")
    # The .pth files of a folder that is added like this are not read, so the editable installs stay out.
    Path(sysconfig.get_path("purelib", "venv", vars={"base": folder}), "borrowed.pth").write_text(
        sysconfig.get_path("purelib")
    )
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PYTHONPATH", raising=False)
    return scripts_of(folder)


def assert_self_contained(scripts):
    files = run(scripts / "python", "-c", WHERE, *FOLDERS).stdout.splitlines()
    assert [Path(file).is_relative_to(scripts.parent) for file in files] == [True] * 3, files
    assert "start" in run(scripts / "openllm", "--help").stdout


@pytest.mark.parametrize("package", FOLDERS)
def test_a_wheel_holds_its_whole_package_and_is_typed(wheels, package):
    source = ROOT / FOLDERS[package] / "src"
    files = {
        p.relative_to(source).as_posix() for p in source.rglob("*") if p.is_file() and "__pycache__" not in p.parts
    }
    with zipfile.ZipFile(wheels[package]) as wheel:
        names = set(wheel.namelist())
    assert f"{package}/py.typed" in names
    assert {name for name in names if ".dist-info/" not in name} == files
    assert any(name.endswith(".dist-info/licenses/LICENSE") for name in names)


def test_install_from_wheels(wheels, scripts):
    # pip sees the borrowed environment's record of the same versions, hence the force.
    run(scripts / "python", *PIP_INSTALL, "--force-reinstall", "--no-deps", *wheels.values())
    assert_self_contained(scripts)


def test_install_from_git_and_serve(scripts, tmp_path):
    repository = commit_copy(tmp_path / "a clone")
    run(scripts / "python", *PIP_INSTALL, f"git+{repository.as_uri()}")
    shutil.move(repository, tmp_path / "gone")

    assert_self_contained(scripts)
    assert repr(STORY_GREEDY) in run(scripts / "python", "-c", SERVE, checkpoint(SMOLLM), STORY_PROMPT).stdout
