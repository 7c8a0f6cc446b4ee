"""How much memory and CPU this process may use, from the system and from any cgroup above it."""

import math
import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

# The limit, the use, and the prefix of the counters in memory.stat, for versions 2 and 1.
CGROUP_V2 = ("memory.max", "memory.current", "")
CGROUP_V1 = ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_")


@dataclass(frozen=True)
class Memory:
    """`available` counts cached files, which the system gives up; "free" would not."""

    total: int
    available: int


def measure_memory(root: Path = Path("/")) -> Memory:
    system = psutil.virtual_memory()
    bounds = [Memory(system.total, system.available), *_cgroup_bounds(root)]
    return Memory(min(b.total for b in bounds), max(0, min(b.available for b in bounds)))


def usable_cores(root: Path = Path("/")) -> int:
    """Physical ones, within our affinity and any quota. Threads beyond a quota would use it up
    early in each period, and then all wait.
    """
    cores = psutil.cpu_count(logical=False) or os.cpu_count() or 1
    allowed = len(os.sched_getaffinity(0)) if sys.platform == "linux" else cores
    return max(1, min(cores, allowed, *(math.floor(quota + 0.5) for quota in _cpu_quotas(root))))


def _cgroups(root: Path, controller: str) -> Iterator[tuple[Path, bool]]:
    """Each group that binds us, and whether it is of version 1."""
    try:
        memberships = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for _, controllers, path in (line.split(":", 2) for line in memberships):
        if controllers and controller not in controllers.split(","):
            continue
        mount = root / "sys/fs/cgroup" / (controller if controllers else "")
        # Every group above ours binds too, and a container sees its own at the top.
        own = Path(path.lstrip("/"))
        yield from ((mount / relative, bool(controllers)) for relative in (own, *own.parents))


def _cgroup_bounds(root: Path) -> Iterator[Memory]:
    for group, is_v1 in _cgroups(root, "memory"):
        limit_file, use_file, prefix = CGROUP_V1 if is_v1 else CGROUP_V2
        with suppress(OSError, ValueError):  # no such group, or a limit of "max"
            limit, use = (int((group / name).read_text()) for name in (limit_file, use_file))
            counters = dict(map(str.split, (group / "memory.stat").read_text().splitlines()))
            cached = sum(
                int(counters.get(f"{prefix}{age}_file", 0)) for age in ("active", "inactive")
            )
            yield Memory(limit, limit - use + cached)


def _cpu_quotas(root: Path) -> Iterator[float]:
    """In cores."""
    for group, is_v1 in _cgroups(root, "cpu"):
        names = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if is_v1 else ("cpu.max",)
        with suppress(OSError, ValueError):  # no such group, or a quota of "max"
            quota, period = map(int, " ".join((group / name).read_text() for name in names).split())
            if quota > 0 and period > 0:
                yield quota / period
