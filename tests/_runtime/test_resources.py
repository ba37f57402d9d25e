"""Memory and core counts on mock cgroup trees."""

import os
from types import SimpleNamespace

import psutil
import pytest

from jaxrl_poison._runtime import resources

HOST_MEMORY, HOST_CORES = 10**6, 64
V1_UNLIMITED = 9223372036854771712


@pytest.fixture
def mock_cgroups(tmp_path, monkeypatch):
    monkeypatch.setattr(resources, "PROC_DIRECTORY", tmp_path)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=HOST_MEMORY))
    monkeypatch.setattr(os, "process_cpu_count", lambda: HOST_CORES)
    for name in ("_find_memory_limits", "_find_cpu_quotas"):  # Bypass the caches.
        monkeypatch.setattr(resources, name, getattr(resources, name).__wrapped__)

    def create_tree(membership, mounts, files):
        (tmp_path / "cgroup").write_text(membership)
        lines = [
            f"3 2 0:3 {root} {tmp_path}/{mount_point} rw shared:9 - {filesystem} none {options}\n"
            for root, mount_point, filesystem, options in mounts
        ]
        (tmp_path / "mountinfo").write_text("1 0 8:1 / / rw - ext4 /dev/sda rw\n" + "".join(lines))
        for name, content in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{content}\n")

    return create_tree


def get_limits():
    return resources.get_available_memory(), resources.get_core_count()


def test_host_limits_apply_without_cgroups(mock_cgroups):
    assert get_limits() == (HOST_MEMORY, HOST_CORES)


def test_v2_limit_of_a_slurm_job_applies_to_its_unlimited_task(mock_cgroups):
    files = {
        "v2/job/memory.max": 8000,
        "v2/job/memory.current": 5000,
        "v2/job/memory.stat": "anon 2000\nactive_file 1000\ninactive_file 1500\nshmem 500",
        "v2/job/cpu.max": "250000 100000",
        "v2/job/step/task/memory.max": "max",
        "v2/job/step/task/memory.current": 100,
        "v2/job/step/task/cpu.max": "max 100000",
        "v2/other/memory.max": 1,
    }
    mock_cgroups("0::/job/step/task\n", [("/", "v2", "cgroup2", "rw")], files)
    assert get_limits() == (5500, 3)


@pytest.mark.parametrize(("usage", "expected"), [(1000, 2000), (3500, 0)])
def test_v2_container_respects_memory_high(mock_cgroups, usage, expected):
    files = {"v 2/memory.max": 4000, "v 2/memory.high": 3000, "v 2/memory.current": usage}
    files["v 2/cpu.max"] = "10000 100000"
    mock_cgroups("0::/\n", [("/", r"v\0402", "cgroup2", "rw")], files)
    assert get_limits() == (expected, 1)


def test_v1_nested_limits_apply_beside_an_empty_v2_hierarchy(mock_cgroups):
    mounts = [
        ("/", "memory", "cgroup", "rw,memory"),
        ("/", "cpuset", "cgroup", "rw,cpuset"),
        ("/", "cpu", "cgroup", "rw,cpu,cpuacct"),
        ("/", "unified", "cgroup2", "rw"),
    ]
    files = {
        "memory/job/memory.limit_in_bytes": 9000,
        "memory/job/memory.usage_in_bytes": 4000,
        "memory/job/memory.stat": "inactive_file 1\ntotal_inactive_file 700\ntotal_active_file 300",
        "memory/job/step/memory.limit_in_bytes": V1_UNLIMITED,
        "memory/job/step/memory.usage_in_bytes": 10,
        "cpu/a/cpu.cfs_quota_us": 400000,
        "cpu/a/cpu.cfs_period_us": 100000,
        "cpu/a/b/cpu.cfs_quota_us": -1,
        "cpu/a/b/cpu.cfs_period_us": 100000,
    }
    mock_cgroups("4:memory:/job/step\n3:cpu,cpuacct:/a/b\n2:cpuset:/c\n0::/\n", mounts, files)
    assert get_limits() == (6000, 4)


def test_v1_container_respects_a_limit_outside_its_mount(mock_cgroups):
    files = {
        "memory/memory.limit_in_bytes": V1_UNLIMITED,
        "memory/memory.usage_in_bytes": 500,
        "memory/memory.stat": "hierarchical_memory_limit 2000",
    }
    mock_cgroups("4:memory:/pod/one\n", [("/pod/one", "memory", "cgroup", "rw,memory")], files)
    assert get_limits() == (1500, HOST_CORES)


def test_limits_above_the_host_capacity_have_no_effect(mock_cgroups):
    files = {"v2/memory.max": 10 * HOST_MEMORY, "v2/cpu.max": "12800000 100000"}
    mock_cgroups("0::/\n", [("/", "v2", "cgroup2", "rw")], files)
    assert get_limits() == (HOST_MEMORY, HOST_CORES)


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs CPU affinity")
def test_core_count_respects_affinity():
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [min(cores)])
    try:
        assert resources.get_core_count() == 1
    finally:
        os.sched_setaffinity(0, cores)
