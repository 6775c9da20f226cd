import re
from contextlib import closing

import pytest

from openllm.engine.cache import budget
from openllm.engine.cache.budget import plan_pool
from openllm_core.engine_config import EngineConfig
from openllm_core.exceptions import ModelLoadError
from tests.support.backends import generate, open_backend, request
from tests.support.tiny import tiny_checkpoint

MIB = 2**20


@pytest.mark.parametrize(
    ("settings", "options", "num_blocks"),
    [
        ({}, {}, 2000),
        ({}, {"num_weight_bytes": 1000 * MIB}, 1500),
        ({}, {"gpu_bytes": 300 * MIB}, 300),
        ({"kv_cache_size": "100MiB"}, {"gpu_bytes": 300 * MIB}, 100),
        ({"max_num_seqs": 1}, {}, 512 + 1000),
    ],
)
def test_the_budget(monkeypatch, settings, options, num_blocks):
    monkeypatch.setattr(budget, "available_memory", lambda: 4000 * MIB)
    assert plan_pool(EngineConfig(**settings), MIB, 8192, **options).num_blocks == num_blocks


def test_past_prompts_get_a_quarter_of_the_free_memory_and_less_once_others_have_taken_some(monkeypatch):
    monkeypatch.setattr(budget, "available_memory", lambda: 4000 * MIB)
    pool = plan_pool(EngineConfig(), MIB, 8192)
    assert pool.max_cached == 1000
    for free, num_touched in ((400, 101), (4000, 1001)):
        monkeypatch.setattr(budget, "available_memory", lambda free=free: free * MIB)
        pool.follow_memory()
        for number in range(2000):
            pool.publish(b"%d %d" % (free, number), blocks := pool.take(1))
            pool.release(blocks)
        assert pool.num_touched == num_touched


def test_the_log_says_how_much_of_past_prompts_is_kept(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(budget, "available_memory", lambda: 8 * MIB)
    path = tiny_checkpoint(tmp_path / "model", "llama")
    with caplog.at_level("INFO", "openllm"), closing(open_backend(path, tmp_path, threads=1)) as backend:
        num_kept = int(re.search(r"Of past prompts it keeps (\d+) tokens", caplog.text)[1])
        prompts = [[3 + number] * 400 + [3] for number in range(num_kept // 400)]
        assert len(prompts) > 3
        for expected in (0, 400):
            results = [generate(backend, request(prompt, max_new_tokens=1))[0] for prompt in prompts]
            assert {events[0].num_cached_tokens for events in results} == {expected}


def test_a_budget_that_holds_nothing_is_refused():
    with pytest.raises(ModelLoadError, match="raise kv_cache_size"):
        plan_pool(EngineConfig(kv_cache_size=1000), MIB, 8192)
