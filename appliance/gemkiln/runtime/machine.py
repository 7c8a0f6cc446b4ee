"""How much memory this process may use, from the system and from any cgroup above it."""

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


def _cgroup_bounds(root: Path) -> Iterator[Memory]:
    try:
        memberships = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for _, controllers, path in (line.split(":", 2) for line in memberships):
        if controllers and "memory" not in controllers.split(","):
            continue
        mount = root / "sys/fs/cgroup" / ("memory" if controllers else "")
        limit_file, use_file, prefix = CGROUP_V1 if controllers else CGROUP_V2
        # Every group above ours binds too, and a container sees its own at the top.
        own = Path(path.lstrip("/"))
        for group in (mount / relative for relative in (own, *own.parents)):
            with suppress(OSError, ValueError):  # no such group, or a limit of "max"
                limit, use = (int((group / name).read_text()) for name in (limit_file, use_file))
                counters = dict(map(str.split, (group / "memory.stat").read_text().splitlines()))
                cached = sum(
                    int(counters.get(f"{prefix}{age}_file", 0)) for age in ("active", "inactive")
                )
                yield Memory(limit, limit - use + cached)
