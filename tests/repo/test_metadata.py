"""What the pyproject.toml files say must fit the code, and each other."""

import importlib.metadata
import sys

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.support.checkout import FOLDERS, ROOT, imported_names, imports_of, project, run

OURS = {project(folder)["name"]: folder for folder in FOLDERS.values()}
VERSION = project(".")["version"]

# From the requirements of vLLM 0.32 and 0.36.
VLLM_PINS = {"numba": "0.65.0", "llvmlite": "0.47.0", "transformers": "5.19.0", "llguidance": "1.7.6"}
VLLM_TORCHES = ["2.13.0", "2.14.0"]


def requirements(folder, extras=True):
    table = project(folder)
    optional = table.get("optional-dependencies", {}).values() if extras else []
    return [Requirement(line) for lines in [table["dependencies"], *optional] for line in lines]


def undeclared(names, declared):
    """The imported packages that none of the declared distributions provides."""
    providers = importlib.metadata.packages_distributions()
    allowed = {canonicalize_name(requirement.name) for requirement in declared}
    packages = {name.split(".")[0] for name in names} - sys.stdlib_module_names
    # An extra that is not installed here is known by its name alone: llama_cpp is in llama-cpp-python.
    return {
        package
        for package in packages
        if not allowed & {canonicalize_name(name) for name in providers.get(package, [])}
        and not any(f"{name}-".startswith(f"{canonicalize_name(package)}-") for name in allowed)
    }


@pytest.mark.parametrize("package", FOLDERS)
def test_every_import_is_declared(package):
    names = set().union(*imports_of(package).values())
    assert undeclared(names, requirements(FOLDERS[package])) <= {package}


def test_every_import_of_the_default_tests_and_the_tools_is_declared():
    lines = (ROOT / "requirements-dev.txt").read_text(encoding="utf-8").splitlines()
    declared = [Requirement(text) for line in lines if (text := line.partition("#")[0].strip())]
    declared += [requirement for folder in OURS.values() for requirement in requirements(folder, extras=False)]
    paths = [*ROOT.glob("tools/**/*.py"), *set(ROOT.glob("tests/**/*.py")) - set(ROOT.glob("tests/full/**/*.py"))]
    names = set().union(*map(imported_names, paths))
    assert undeclared(names, declared) <= {*FOLDERS, "tests", "tools", "openvino_genai", "onnxruntime"}


@pytest.mark.parametrize("folder", OURS.values())
def test_siblings_are_pinned_exactly(folder):
    assert project(folder)["version"] == VERSION
    assert {str(r.specifier) for r in requirements(folder) if r.name in OURS} <= {f"=={VERSION}"}


@pytest.mark.parametrize("folder", OURS.values())
def test_each_package_has_the_licence(folder):
    assert (ROOT / folder / "LICENSE").read_bytes() == (ROOT / "LICENSE").read_bytes()


def test_core_and_client_require_little():
    core = {r.name for r in requirements("openllm-core")}
    assert core == {"attrs", "cattrs", "pydantic"}
    assert {r.name for r in requirements("openllm-client", extras=False)} <= {"openllm-core", "httpx", *core}


def test_the_root_names_our_packages_by_path():
    assert set(project(".")["dependencies"]) == {f"{name} @ {{root:uri}}/{folder}" for name, folder in OURS.items()}


def test_the_root_passes_every_extra_on():
    extras = project("openllm-python")["optional-dependencies"]
    expected = {extra: [f"openllm[{extra}] @ {{root:uri}}/openllm-python"] for extra in extras}
    assert project(".")["optional-dependencies"] == expected


@pytest.mark.parametrize(("name", "version"), [*VLLM_PINS.items(), *(("torch", v) for v in VLLM_TORCHES)])
def test_our_ranges_admit_vllm(name, version):
    (requirement,) = (r for r in requirements("openllm-python", extras=False) if r.name == name)
    assert version in requirement.specifier


def test_the_launcher_and_the_test_environments_agree_on_torch():
    version = run(sys.executable, "-c", "import launch; print(launch.TORCH_VERSION)", cwd=ROOT).stdout.strip()
    assert f"torch=={version}" in (ROOT / "requirements-dev.txt").read_text(encoding="utf-8").split()
    assert f'"torch=={version}"' in (ROOT / "hatch.toml").read_text(encoding="utf-8")
