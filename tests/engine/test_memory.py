import pytest

from openllm.engine import memory
from openllm.engine.memory import available_memory, plan_pool
from openllm_core.engine_config import EngineConfig
from openllm_core.exceptions import ModelLoadError

MIB = 2**20


def write(folder, files):
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        (folder / name).write_text(f"{content}\n")


def test_a_parent_groups_limit_counts_and_its_page_cache_does_not(tmp_path):
    write(tmp_path, {"self": "0::/pod/server"})
    write(
        tmp_path / "pod", {"memory.max": 100 * MIB, "memory.current": 70 * MIB, "memory.stat": f"inactive_file {MIB}"}
    )
    write(tmp_path / "pod/server", {"memory.max": "max", "memory.current": MIB, "memory.stat": "anon 1"})
    assert available_memory(tmp_path, tmp_path / "self") == 31 * MIB


def test_a_version_one_container_sees_its_group_at_the_root(tmp_path):
    write(tmp_path, {"self": "5:cpu:/docker/a\n4:memory:/docker/a"})
    files = {"memory.limit_in_bytes": 64 * MIB, "memory.usage_in_bytes": 4 * MIB, "memory.stat": "rss 1"}
    write(tmp_path / "memory", files)
    assert available_memory(tmp_path, tmp_path / "self") == 60 * MIB


def test_without_groups_the_machine_decides(tmp_path):
    assert available_memory(tmp_path, tmp_path / "absent") > 100 * MIB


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
    monkeypatch.setattr(memory, "available_memory", lambda: 4000 * MIB)
    assert plan_pool(EngineConfig(**settings), MIB, 8192, **options).num_blocks == num_blocks


def test_a_budget_that_holds_nothing_is_refused():
    with pytest.raises(ModelLoadError, match="raise kv_cache_size"):
        plan_pool(EngineConfig(kv_cache_size=1000), MIB, 8192)
