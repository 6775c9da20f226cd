"""Nothing imports from a layer above its own. docs/architecture.md draws the same layers."""

import sys

import pytest

from tests.support.checkout import FOLDERS, ROOT, imported_names, imports_of

LAYERS = [
    ["openllm.__main__", "openllm.cli", "openllm.integrations"],
    ["openllm"],
    ["openllm.bundle"],
    ["openllm.server", "openllm.testing"],
    ["openllm.auto", "openllm.llm", "openllm.runner"],
    ["openllm.library"],
    ["openllm.text"],
    ["openllm.backends", "openllm.embedding", "openllm.training", "openllm.devices"],
    ["openllm.engine"],
    ["openllm.store", "openllm.settings", "openllm.extras", "openllm.usage_reports", "openllm.forks", "openllm.lanes"],
    ["openllm.client", "openllm_client"],
    ["openllm_core"],
]
DEPTHS = {name: depth for depth, layer in enumerate(LAYERS) for name in layer}
IMPORTS = {module: names for package in FOLDERS for module, names in imports_of(package).items()}


def is_within(name, package):
    return f"{name}.".startswith(f"{package}.")


def part_of(name):
    return max((part for part in DEPTHS if is_within(name, part)), key=len, default=None)


def imports_within(package):
    pairs = [(module, name) for module, names in IMPORTS.items() if is_within(module, package) for name in names]
    assert pairs, f"{package} has moved"
    return pairs


def test_every_module_is_given_a_layer():
    assert [module for module in IMPORTS if part_of(module) == "openllm"] == ["openllm"]


@pytest.mark.parametrize("package", FOLDERS)
def test_imports_go_down(package):
    upward = [
        f"{module} imports {name}"
        for module, name in imports_within(package)
        if part_of(name) and DEPTHS[part_of(name)] < DEPTHS[part_of(module)]
    ]
    assert upward == []


def test_kernels_import_nothing_of_ours():
    kernels = "openllm.engine.kernels"
    assert [name for _, name in imports_within(kernels) if part_of(name) and not is_within(name, kernels)] == []


def test_runners_know_nothing_of_scheduling():
    scheduling = [f"openllm.engine.{name}" for name in ("scheduler", "blocks", "sequence", "worker")]
    assert set(scheduling) <= set(IMPORTS)
    pairs = imports_within("openllm.engine.runners")
    assert [pair for pair in pairs if any(is_within(pair[1], module) for module in scheduling)] == []


@pytest.mark.parametrize("script", ["launch.py", "tools/race.py"])
def test_scripts_need_only_the_standard_library(script):
    assert {name.split(".")[0] for name in imported_names(ROOT / script)} <= sys.stdlib_module_names
