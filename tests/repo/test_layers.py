"""Nothing imports from a layer above its own. docs/internals/architecture.md lists the same layers."""

import graphlib
import itertools
import sys

import pytest

from tests.support.checkout import FOLDERS, ROOT, imported_names, imports_of

LAYERS = [
    ["openllm.__main__", "openllm.cli", "openllm.integrations"],
    ["openllm"],
    ["openllm.bundle", "openllm.batch", "openllm.forecast"],
    ["openllm.server", "openllm.testing"],
    ["openllm.llm"],
    ["openllm.embedding", "openllm.training"],
    ["openllm.text"],
    ["openllm.backends"],
    ["openllm.engine"],
    ["openllm.runners"],
    ["openllm.models"],
    ["openllm.weights"],
    ["openllm.kernels"],
    ["openllm.store", "openllm.machine"],
    ["openllm.settings", "openllm.extras", "openllm.usage_reports", "openllm.forks", "openllm.lanes", "openllm.turns"],
    ["openllm.patches", "openllm.environment", "openllm.log_names"],
    ["openllm.client", "openllm_client"],
    ["openllm_core"],
]
DEPTHS = {name: depth for depth, layer in enumerate(LAYERS) for name in layer}
IMPORTS = {module: names for package in FOLDERS for module, names in imports_of(package).items()}


def is_within(name, package):
    return f"{name}.".startswith(f"{package}.")


def part_of(name):
    return max((part for part in DEPTHS if is_within(name, part)), key=len, default=None)


def enclosing(name):
    return itertools.accumulate(name.split("."), "{}.{}".format)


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


def test_kernels_import_nothing_of_ours_but_the_patch_of_numba():
    assert {part_of(name) for _, name in imports_within("openllm.kernels")} == {
        None,
        "openllm.kernels",
        "openllm.patches",
    }


def test_the_engine_knows_no_model():
    unknown = ("openllm.runners", "openllm.models", "openllm.weights", "openllm.store")
    names = {name for _, name in imports_within("openllm.engine") if part_of(name) in unknown}
    assert {name.rpartition(".")[0] for name in names} == {"openllm.runners.step"}


def test_no_modules_import_each_other():
    graph = {
        module: {name if name in IMPORTS else name.rpartition(".")[0] for name in names} - {module}
        for module, names in IMPORTS.items()
    }
    assert set(graphlib.TopologicalSorter(graph).static_order()) >= IMPORTS.keys()  # A cycle raises.


def test_no_folders_import_each_other():
    folders = {module.rpartition(".")[0] for module in IMPORTS}
    graph = {folder: set() for folder in folders}
    for module, names in IMPORTS.items():
        for name in names:
            # They are compared at the level at which their paths part.
            pairs = zip(enclosing(module), enclosing(name), strict=False)
            importer, imported = next((pair for pair in pairs if pair[0] != pair[1]), (None, None))
            if {importer, imported} <= folders:
                graph[importer].add(imported)
    assert "openllm.backends" in graph["openllm.llm"]
    graphlib.TopologicalSorter(graph).prepare()  # A cycle raises.


@pytest.mark.parametrize("script", ["launch.py", "tools/race.py"])
def test_scripts_need_only_the_standard_library(script):
    assert {name.split(".")[0] for name in imported_names(ROOT / script)} <= sys.stdlib_module_names
