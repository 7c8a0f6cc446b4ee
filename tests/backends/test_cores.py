import os

import psutil
import pytest

from gemkiln.backends.machine import usable_cores

V1, V2 = "4:cpu,cpuacct:/box/job\n3:cpuset:/", "0::/box/job"


def v1(folder, quota):
    return {f"cpu/{folder}/cpu.cfs_quota_us": quota, f"cpu/{folder}/cpu.cfs_period_us": 100_000}


@pytest.mark.parametrize(
    "membership, files, cores",
    [
        (V2, {}, 24),
        (V2, {"box/job/cpu.max": "max 100000"}, 24),
        (V2, {"box/job/cpu.max": "max 100000", "box/cpu.max": "400000 100000"}, 4),
        (V2, {"box/job/cpu.max": "125000 50000", "cpu.max": "800000 100000"}, 3),
        (V2, {"box/job/cpu.max": "10000 100000"}, 1),
        (V2, {"box/job/cpu.max": "6400000 100000"}, 24),
        (V2, {"box/job/cpu.max": "nonsense"}, 24),
        (V1, v1("box/job", -1), 24),
        (V1, v1("box/job", -1) | v1(".", 620_000), 6),
    ],
)
def test_threads_stay_within_the_affinity_and_every_quota(
    monkeypatch, tmp_path, membership, files, cores
):
    monkeypatch.setattr(psutil, "cpu_count", lambda logical: 32)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(24))
    files = {f"sys/fs/cgroup/{name}": content for name, content in files.items()}
    for name, content in (files | {"proc/self/cgroup": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    assert usable_cores(tmp_path) == cores
