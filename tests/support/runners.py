"""Fixtures that load tiny checkpoints on a runner."""

import functools

import pytest
import torch

from openllm.runners.pytorch.model import load_transformers_model
from openllm.weights.adapters import read_adapter
from openllm_core.backend import ModelFiles, ModelSpec
from openllm_core.engine_config import EngineConfig
from tests.support.tiny import tiny_checkpoint


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """Gives the folder of a tiny checkpoint. Those with no special settings are built once."""

    def build(architecture, **settings):
        return tiny_checkpoint(tmp_path_factory.mktemp(architecture), architecture, **settings)

    shared = functools.cache(build)
    return lambda architecture, **settings: (build if settings else shared)(architecture, **settings)


@pytest.fixture
def make_spec(tmp_path):
    def make(path, *, trust_remote_code=False, **engine):
        # One thread, as tiny products only wait for a second.
        config = EngineConfig(**{"threads": 1, "device": "cpu"} | engine)
        return ModelSpec(files=ModelFiles(path, tmp_path / "cache"), engine=config, trust_remote_code=trust_remote_code)

    num_threads = torch.get_num_threads()
    yield make
    torch.set_num_threads(num_threads)


@pytest.fixture
def make_runner(make_spec):
    def make(load, path, adapters=None, **settings):
        spec = make_spec(path, **settings)
        read = {name: read_adapter(name, folder) for name, folder in (adapters or {}).items()}
        return load(load_transformers_model(spec), spec, read)

    return make
