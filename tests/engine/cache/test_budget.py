import pytest

from openllm.engine.cache import budget
from openllm.engine.cache.budget import plan_pool
from openllm_core.engine_config import EngineConfig
from openllm_core.exceptions import ModelLoadError

MIB = 2**20


@pytest.mark.parametrize(
    ("settings", "options", "num_blocks"),
    [
        ({}, {}, 2000),
        ({}, {"num_weight_bytes": 1000 * MIB}, 1500),
        ({}, {"gpu_bytes": 300 * MIB}, 300),
        ({"kv_cache_size": "100MiB"}, {"gpu_bytes": 300 * MIB}, 100),
        ({"max_num_seqs": 1}, {}, 512 + 512),
    ],
)
def test_the_budget(monkeypatch, settings, options, num_blocks):
    monkeypatch.setattr(budget, "available_memory", lambda: 4000 * MIB)
    assert plan_pool(EngineConfig(**settings), MIB, 8192, **options).num_blocks == num_blocks


def test_a_budget_that_holds_nothing_is_refused():
    with pytest.raises(ModelLoadError, match="raise kv_cache_size"):
        plan_pool(EngineConfig(kv_cache_size=1000), MIB, 8192)
