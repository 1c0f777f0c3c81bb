"""How many threads the C++ kernels take."""

import os

import pytest
import torch
from cov_kernels.cpu_quota import cpu_quota

cpu = pytest.importorskip("cov_kernels.cpu", exc_type=ImportError)


@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        ("0::/", {"cpu.max": "150000 100000"}, 2),
        ("0::/", {"cpu.max": "max 100000"}, None),
        ("0::/a/b", {"a/cpu.max": "300000 100000", "a/b/cpu.max": "800000 100000", "c/cpu.max": "1 9"}, 3),
        ("4:cpu,cpuacct:/docker/x\n0::/", {"cpu/cpu.cfs_quota_us": "20000", "cpu/cpu.cfs_period_us": "100000"}, 1),
        ("1:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, None),
        ("1:cpuset:/a", {"cpu/a/cpu.cfs_quota_us": "1", "cpu/a/cpu.cfs_period_us": "1"}, None),
    ],
)
def test_the_quota_is_the_least_of_the_groups_that_hold_the_process(tmp_path, membership, files, cores):
    assert cpu_quota(tmp_path) is None
    for name, text in ({"proc/self/cgroup": membership} | {f"sys/fs/cgroup/{k}": v for k, v in files.items()}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert cpu_quota(tmp_path) == cores


@pytest.mark.skipif(not hasattr(os, "sched_getaffinity"), reason="this system has no affinity masks")
def test_threads_follow_torch_the_quota_and_the_affinity_mask(monkeypatch):
    def threads(wanted, quota):
        monkeypatch.setattr(torch, "get_num_threads", lambda: wanted)
        monkeypatch.setattr(cpu, "cpu_quota", lambda: quota)
        return cpu.CpuOperators().threads()

    allowed = os.sched_getaffinity(0)
    assert (threads(1, None), threads(999, 1), threads(999, None)) == (1, 1, len(allowed))
    os.sched_setaffinity(0, [min(allowed)])
    try:
        assert threads(999, None) == 1
    finally:
        os.sched_setaffinity(0, allowed)
