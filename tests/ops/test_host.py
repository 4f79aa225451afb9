from types import SimpleNamespace

import pytest

from paddlewheel.ops import host


@pytest.fixture
def container(tmp_path, monkeypatch):
    """A machine with 64 cores and 1,000 free bytes, and the given cgroup files."""
    monkeypatch.setattr(host.os, "sched_getaffinity", lambda _: set(range(64)), raising=False)
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=1000))
    monkeypatch.setattr(host, "_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(host, "_HIERARCHY", tmp_path)

    def limits(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")
        return host.usable_cores(), host.available_memory()

    return limits


def test_without_cgroups_the_affinity_mask_and_free_memory_count(container):
    assert container({}) == (64, 1000)


def test_unlimited_groups_limit_nothing(container):
    files = {"membership": "0::/", "cpu.max": "max 100000", "memory.max": "max", "memory.current": 5}
    assert container(files) == (64, 1000)


def test_the_tightest_ancestor_decides_and_cached_files_count_as_free(container):
    files = {
        "membership": "0::/pod/job",
        "pod/cpu.max": "250000 100000",
        "pod/job/cpu.max": "800000 100000",
        "pod/memory.max": 500,
        "pod/memory.current": 450,
        "pod/memory.stat": "anon 150\nactive_file 100\ninactive_file 200",
        "pod/job/memory.max": 900,
        "pod/job/memory.current": 100,
    }
    assert container(files) == (3, 350)


def test_version_1_limits_apply_where_the_group_is_mounted_as_the_root(container):
    files = {
        "membership": "4:memory:/docker/abc\n3:cpu,cpuacct:/docker/abc\n1:name=systemd:/docker/abc",
        "cpu/cpu.cfs_quota_us": 50000,
        "cpu/cpu.cfs_period_us": 100000,
        "memory/memory.limit_in_bytes": 400,
        "memory/memory.usage_in_bytes": 300,
        "memory/memory.stat": "inactive_file 1\ntotal_inactive_file 20",
    }
    assert container(files) == (1, 120)
