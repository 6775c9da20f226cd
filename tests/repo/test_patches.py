"""The libraries are as `openllm/patches.py` takes them to be, and no other module patches one."""

import ast
import importlib.util
import sys
from pathlib import Path

import numba
import pytest
import torch
from numba.core.caching import NullCache

from openllm import patches
from openllm.runners.pytorch.hub_kernels import hub_kernels_allowed
from tests.support.checkout import ROOT, imported_names, run

SOURCES = [file for file in ROOT.glob("openllm-*/src/**/*.py") if file.name != "patches.py"]


def test_no_other_module_imports_a_private_one():
    names = {name for file in SOURCES for name in imported_names(file) if not name.startswith("openllm")}
    assert [name for name in names if any(part[0] == "_" and part[1] != "_" for part in name.split("."))] == []


def test_no_other_module_assigns_to_what_it_imports():
    def assignments(file):
        nodes = list(ast.walk(ast.parse(file.read_bytes())))
        imported = {node.asname or node.name.partition(".")[0] for node in nodes if isinstance(node, ast.alias)}
        stored = (node for node in nodes if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store))
        names = (name for name in map(ast.unparse, stored) if "(" not in name)
        return [f"{file}: {name}" for name in names if name.partition(".")[0] in imported]

    assert [found for file in SOURCES for found in assignments(file)] == []


def test_numba_asks_the_cache_that_it_is_given():
    calls = []

    class Cache(NullCache):
        def load_overload(self, signature, context):
            calls.append("load")

        def save_overload(self, signature, compiled):
            calls.append("save")

    double = numba.njit(lambda x: 2 * x)
    patches.set_numba_cache(double, Cache())
    assert (double(21), calls) == (42, ["load", "save"])


def test_a_numba_callback_asks_the_cache_that_it_is_given():
    class Cache(NullCache):
        def load_overload(self, signature, context):
            raise LookupError(signature)

    with pytest.raises(LookupError, match="int64"):
        patches.numba_callback(lambda x: None, (numba.int64,), Cache())


def test_transformers_fetches_kernels_through_get_kernel():
    from transformers.integrations import hub_kernels

    with patches.get_kernel_replaced(lambda name, **_: sys.exit(name)), pytest.raises(SystemExit, match="some/kernel"):
        hub_kernels.load_and_register_attn_kernel("some/kernel")


def test_a_4_bit_layer_keeps_its_weights_on_a_cpu_that_would_repack_them(monkeypatch):
    with hub_kernels_allowed(False):
        from bitsandbytes.nn import modules

    monkeypatch.setattr(modules, "has_avx512bf16", lambda: True)
    layer = modules.Linear4bit(128, 64, compress_statistics=False).to("cpu").eval()
    weights = layer.weight.data.clone()
    patches.stop_bitsandbytes_repacking(layer)
    layer(torch.ones(3, 128))
    assert torch.equal(layer.weight.data, weights)


def test_bentomls_worker_makes_its_server_after_it_imports_the_service():
    (folder,) = importlib.util.find_spec("_bentoml_impl").submodule_search_locations
    worker = Path(folder, "worker", "service.py").read_text()
    assert worker.index("service = load(") < worker.index("uvicorn.Server(config).run(sockets=[")


def test_bentomls_timeout_alone_is_dropped():
    script = """
import bentoml
from openllm.patches import drop_bentomls_timeout
app = bentoml.service(traffic={"timeout": 100})(type("Empty", (), {})).to_asgi()
before = list(app.user_middleware)
drop_bentomls_timeout(app, 10)
print(*(each.cls.__name__ for each in before if each not in app.user_middleware))
"""
    assert run(sys.executable, "-c", script).stdout.split() == ["TimeoutMiddleware"]
