"""The cores and memory that this process may use. A container, Slurm or systemd may allow less than the machine has."""

import math
import os
import resource
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_ROOT = Path("/")  # Tests lay out their own /proc and /sys.


def usable_cores() -> int:
    """Threads beyond a CPU quota do not run in parallel: they use the quota up, and then all of them pause."""
    counts = [len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1]
    for group in _cgroups("cpu"):
        for files in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with suppress(OSError, ValueError):  # With no quota, v2 says "max" and v1 says -1.
                quota, period = (int(word) for file in files for word in (group / file).read_text().split())
                counts += [math.ceil(quota / period)] if quota > 0 else []
    return min(counts)


def total_memory() -> int:
    machine = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return min([machine, *(limit for _, limit in _memory_limits())])


def available_memory() -> int:
    """What could still be taken. The page cache counts as free, but files in /dev/shm do not."""
    amounts = [total_memory()]
    with suppress(OSError, KeyError):
        amounts.append(_counters(_ROOT / "proc/meminfo")["MemAvailable:"] * 1024)
    for group, limit in _memory_limits():
        with suppress(OSError):
            used = _counters(group / "memory.stat")
            names = ("anon", "shmem") if "anon" in used else ("total_rss", "total_shmem")  # v2 and v1.
            amounts.append(limit - sum(used.get(name, 0) for name in names))
    return max(0, min(amounts))


def memory_under_ulimit() -> float:
    """What `ulimit -v` and `ulimit -d` still leave to this process."""
    left = [math.inf]
    used = dict(line.split()[:2] for line in _lines("proc/self/status") if line.startswith("Vm"))
    for kind, name in ((resource.RLIMIT_AS, "VmSize:"), (resource.RLIMIT_DATA, "VmData:")):
        if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            left.append(max(0, limit - 1024 * int(used.get(name, 0))))
    return min(left)


def _memory_limits() -> Iterator[tuple[Path, int]]:
    """Each cgroup's limits. `memory.high` counts too: past it a process is not killed, but slowed to a crawl."""
    for group in _cgroups("memory"):
        for file in ("memory.max", "memory.high", "memory.limit_in_bytes"):
            with suppress(OSError, ValueError):
                yield group, int((group / file).read_text())
        with suppress(OSError, KeyError):  # v1 also tells of the levels above a container, which it cannot see.
            yield group, _counters(group / "memory.stat")["hierarchical_memory_limit"]


def _cgroups(controller: str) -> Iterator[Path]:
    """The folders of this process's cgroup and of all above it, in v2 and in v1. A limit at any of them binds."""
    own = {}
    for line in _lines("proc/self/cgroup"):
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            own["cgroup" if controllers else "cgroup2"] = Path(path)
    for fields in map(str.split, _lines("proc/self/mountinfo")):
        (mounted, mount_point), kind, options = fields[3:5], fields[-3], fields[-1].split(",")
        if kind in own and (kind == "cgroup2" or controller in options):
            # A container may have only its own part of the tree mounted.
            inner = own[kind].relative_to(mounted) if own[kind].is_relative_to(mounted) else Path()
            yield from (_ROOT / mount_point.lstrip("/") / level for level in (inner, *inner.parents))


def _lines(path: str) -> list[str]:
    try:
        return os.fsdecode((_ROOT / path).read_bytes()).splitlines()
    except OSError:
        return []


def _counters(path: Path) -> dict[str, int]:
    return {words[0]: int(words[1]) for words in map(str.split, path.read_text().splitlines())}
