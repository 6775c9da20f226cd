import math

import pytest

from openllm.machine.cgroups import cpu_quota, memory_room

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
    assert memory_room(tmp_path, tmp_path / "self") == 31 * MIB


def test_a_version_one_container_sees_its_group_at_the_root(tmp_path):
    write(tmp_path, {"self": "5:cpu:/docker/a\n4:memory:/docker/a"})
    files = {"memory.limit_in_bytes": 64 * MIB, "memory.usage_in_bytes": 4 * MIB, "memory.stat": "rss 1"}
    write(tmp_path / "memory", files)
    assert memory_room(tmp_path, tmp_path / "self") == 60 * MIB


def test_without_groups_there_is_no_limit(tmp_path):
    assert memory_room(tmp_path, tmp_path / "absent") == math.inf


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({}, math.inf),
        ({"cpu.max": "max 100000"}, math.inf),
        ({"pod/cpu.max": "150000 100000", "pod/app/cpu.max": "400000 100000"}, 1.5),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, math.inf),
        ({"cpu/cpu.cfs_quota_us": "300000", "cpu/cpu.cfs_period_us": "100000"}, 3),
    ],
)
def test_cgroup_quotas(files, cores, tmp_path):
    for name, text in {**files, "membership": "1:cpu:/\n0::/pod/app"}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert cpu_quota(tmp_path, tmp_path / "membership") == cores
