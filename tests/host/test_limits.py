"""Limits on cores and memory, read from a /proc and a /sys that the tests lay out."""

import os

import pytest
import torch

from plait.host import limits as host
from plait.launch import rendezvous
from plait.snapshot import capacity

GIB = 1 << 30
UNLIMITED_V1 = str((1 << 63) - 4096)
V2 = "30 24 0:26 {} /sys/fs/cgroup rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate\n"
V1 = (
    "33 25 0:28 {0} /sys/fs/cgroup/memory rw shared:9 - cgroup cgroup rw,memory\n"
    "34 25 0:29 {0} /sys/fs/cgroup/cpu,cpuacct rw - cgroup cgroup rw,cpu,cpuacct\n"
    "35 25 0:30 / /sys/fs/cgroup/unified rw - cgroup2 cgroup2 rw\n"
)
V1_GROUPS = "5:memory:{0}\n4:cpu,cpuacct:{0}\n1:name=systemd:/other\n0::/other\n"
USED_V2, USED_V1 = (f"{a} {GIB}\n{b} {GIB}\nfile {GIB}\n" for a, b in [("anon", "shmem"), ("total_rss", "total_shmem")])
# Each allows 8 GiB, of which 2 are taken, and 2.5 cores.
LIMITED = {
    "v2-slurm": (
        "0::/slurm/job_7/step_0/task_0\n",
        V2.format("/"),
        {
            "slurm/memory.max": str(64 * GIB),
            "slurm/job_7/memory.max": str(8 * GIB),
            "slurm/job_7/memory.stat": USED_V2,
            "slurm/job_7/step_0/task_0/memory.max": "max",
            "slurm/job_7/step_0/cpu.max": "250000 100000",
            "slurm/job_7/step_0/task_0/cpu.max": "max 100000",
            "slurm/job_8/memory.max": str(GIB),
        },
    ),
    "v2-container": (
        "0::/\n",
        V2.format("/"),
        {"memory.max": "max", "memory.high": str(8 * GIB), "memory.stat": USED_V2, "cpu.max": "125000 50000"},
    ),
    "v1-slurm": (
        V1_GROUPS.format("/slurm/job_7/step_0"),
        V1.format("/"),
        {
            "memory/memory.limit_in_bytes": UNLIMITED_V1,
            "memory/slurm/job_7/memory.limit_in_bytes": str(8 * GIB),
            "memory/slurm/job_7/memory.stat": USED_V1,
            "memory/slurm/job_7/step_0/memory.limit_in_bytes": UNLIMITED_V1,
            "cpu,cpuacct/cpu.cfs_quota_us": "-1",
            "cpu,cpuacct/cpu.cfs_period_us": "100000",
            "cpu,cpuacct/slurm/cpu.cfs_quota_us": "250000",
            "cpu,cpuacct/slurm/cpu.cfs_period_us": "100000",
        },
    ),
    "v1-container-in-a-limited-pod": (
        V1_GROUPS.format("/pod/container"),
        V1.format("/pod/container"),
        {
            "memory/memory.limit_in_bytes": UNLIMITED_V1,
            "memory/memory.stat": f"{USED_V1}hierarchical_memory_limit {8 * GIB}\n",
            "cpu,cpuacct/cpu.cfs_quota_us": "250000",
            "cpu,cpuacct/cpu.cfs_period_us": "100000",
        },
    ),
}


@pytest.fixture
def lay_out(tmp_path, monkeypatch):
    """A machine of 64 cores and 512 GiB, of which 400 are available."""
    sysconf = os.sysconf
    monkeypatch.setattr(host, "_ROOT", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    pages = 512 * GIB // sysconf("SC_PAGE_SIZE")
    monkeypatch.setattr(os, "sysconf", lambda name: pages if name == "SC_PHYS_PAGES" else sysconf(name))

    def lay_out(groups, mounts, limits):
        files = {"proc/self/cgroup": groups, "proc/self/mountinfo": mounts}
        files["proc/meminfo"] = f"MemTotal: {512 << 20} kB\nMemAvailable: {400 << 20} kB\n"
        for name, text in (files | {f"sys/fs/cgroup/{name}": text for name, text in limits.items()}).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)

    return lay_out


@pytest.mark.parametrize("machine", LIMITED)
def test_the_tightest_limit_at_any_level_binds(lay_out, machine):
    lay_out(*LIMITED[machine])
    assert (host.usable_cores(), host.total_memory(), host.available_memory()) == (3, 8 * GIB, 6 * GIB)


@pytest.mark.parametrize("groups", [("", ""), ("0::/user.slice\n", V2.format("/"))], ids=["none", "no-limits"])
def test_without_limits_the_whole_machine_counts(lay_out, groups):
    lay_out(*groups, {"user.slice/memory.max": "max", "user.slice/cpu.max": "max 100000"})
    assert (host.usable_cores(), host.total_memory(), host.available_memory()) == (64, 512 * GIB, 400 * GIB)


def test_ranks_and_savers_start_no_more_threads_than_the_quota_runs(lay_out, monkeypatch):
    lay_out("0::/\n", V2.format("/"), {"cpu.max": "800000 100000"})
    counts = []
    monkeypatch.setattr(torch, "set_num_threads", counts.append)
    monkeypatch.setattr(os, "sched_setscheduler", lambda *_: None, raising=False)
    monkeypatch.delenv("OMP_NUM_THREADS")
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    rendezvous._share_cores()
    assert (counts, capacity.saver_threads(torch.device("cuda"), 2)) == ([4], 2)
