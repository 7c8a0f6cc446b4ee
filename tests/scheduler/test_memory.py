import mmap
import re
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import psutil
import pytest

from gemkiln import Appliance, GemkilnError, Step
from gemkiln.backends.machine import Memory, measure_memory
from gemkiln.bundle.contract import Element
from gemkiln.scheduler.memory.plan import MemoryPlan
from gemkiln_export.generated.geometry import FULL_SIZE
from tests.support.scripted import Watched
from tests.support.small_models import prompt_of

GB, GIB = 10**9, 2**30
Q4 = MemoryPlan(FULL_SIZE, 16_700_000_000, Element.BFLOAT16)


def system(monkeypatch, available):
    memory = SimpleNamespace(total=120 * GIB, free=2 * GIB, available=available)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: memory)


def test_little_free_but_much_available_starts_and_little_available_is_refused(
    bundles, monkeypatch, tmp_path
):
    monkeypatch.setattr(
        "gemkiln.scheduler.memory.fitting.measure_memory", lambda: measure_memory(tmp_path)
    )
    monkeypatch.setattr("gemkiln.bundle.manifest.Manifest.size", 17 * GB)
    system(monkeypatch, 100 * GIB)
    with Appliance(bundles()) as appliance:
        assert appliance.chat("Hi", max_tokens=1, max_steps=1).token_ids
    system(monkeypatch, 10 * GIB)
    with monkeypatch.context() as patch:
        patch.setattr(mmap, "mmap", lambda *_, **__: pytest.fail("it allocated"))
        patch.setattr(
            "gemkiln.backends.cpu.engine.open_graph", lambda *_, **__: pytest.fail("it loaded")
        )
        with pytest.raises(
            GemkilnError, match=r"needs 17\.\d GB.* 10\.7 GB of memory is available"
        ):
            Appliance(bundles())
    Appliance(bundles(), memory_gb=20).close()


@pytest.mark.parametrize(
    "membership, folder, names, prefix",
    [
        ("0::/box/job", "box", ("memory.max", "memory.current"), ""),
        ("0::/not/mounted", "", ("memory.max", "memory.current"), ""),
        (
            "5:cpu:/\n4:memory:/box",
            "memory/box",
            ("memory.limit_in_bytes", "memory.usage_in_bytes"),
            "total_",
        ),
    ],
)
def test_a_cgroup_above_the_process_bounds_it(
    monkeypatch, tmp_path, membership, folder, names, prefix
):
    system(monkeypatch, 100 * GIB)
    counters = f"anon 5\n{prefix}active_file {GB}\n{prefix}inactive_file {2 * GB}"
    files = {
        "proc/self/cgroup": membership,
        "sys/fs/cgroup/box/job/memory.max": "max",
        f"sys/fs/cgroup/{folder}/{names[0]}": 8 * GB,
        f"sys/fs/cgroup/{folder}/{names[1]}": 7 * GB,
        f"sys/fs/cgroup/{folder}/memory.stat": counters,
    }
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    assert measure_memory(tmp_path) == Memory(total=8 * GB, available=4 * GB)
    system(monkeypatch, GB)
    assert measure_memory(tmp_path).available == GB


def test_more_memory_buys_context_then_slots_then_the_rest_of_the_context():
    sizes = [*range(150, 350), *range(350, 1200, 50)]
    plans = [Q4.within(size * GB // 10) for size in sizes]
    assert plans[0] is None
    assert all(not p or p.total <= n * GB // 10 for n, p in zip(sizes, plans, strict=True))
    shapes = list(dict.fromkeys((plan.context, plan.slots) for plan in plans if plan))
    assert shapes == [
        *((2**n, 1) for n in range(11, 16)),
        (32_768, 2),
        *((2**n, 4) for n in range(15, 19)),
    ]


def test_what_is_asked_for_is_kept_or_refused_with_what_would_fit():
    plan = Q4.fitted(30 * GB, 200_000, None)
    assert (plan.context, plan.slots) == (200_000, 4)
    assert Q4.fitted(30 * GB, None, 7).slots == 7
    with pytest.raises(GemkilnError, match=r"context of 262,144 in 3 slots.* 22\.0 GB") as refusal:
        Q4.fitted(22 * GB, 262_144, 3)
    fitting = int(
        re.search(r"What fits is a context of ([\d,]+)", str(refusal.value))[1].replace(",", "")
    )
    assert Q4.fitted(22 * GB, fitting, 1).total <= 22 * GB < replace(Q4, context=2 * fitting).total


def test_spare_memory_grows_the_pool_until_every_slot_can_fill_the_context():
    plans = [Q4.fitted(size * GB, 65_536, 4) for size in range(21, 40)]
    for kind in ("sliding", "global"):
        counts = [plan.pages[kind] for plan in plans]
        assert counts == sorted(counts)
        assert len(set(counts)) > 5
    assert plans[0].pages["global"] < 1.1 * 65_536 / 64
    assert plans[-1].pages["global"] == 4 * 65_536 / 64 + 1


def test_the_workspace_stops_growing_with_the_slots():
    assert replace(Q4, slots=8).workspace == replace(Q4, slots=500).workspace


def test_preparing_requests_is_in_the_plan_and_yields_to_a_model_that_barely_fits(bundles):
    with Appliance(bundles(), memory_gb=8, context=2048, slots=1) as appliance:
        own = appliance.planned_memory - appliance.preparation_memory
        assert appliance.preparation_memory == pytest.approx((8 * GB - own) / 6, rel=0.01)
    with Appliance(bundles(), memory_gb=own / GB + 0.14) as appliance:
        assert appliance.preparation_memory == 128 << 20
    with pytest.raises(GemkilnError, match=r"134\.2 MB for preparing requests"):
        Appliance(bundles(), memory_gb=0.01)


def test_only_global_layers_grow_with_the_context():
    short, long = (replace(Q4, context=n) for n in (131_072, 262_144))
    assert long.total - short.total == 131_072 * 5 * 2 * 2 * 512 * 2
    assert replace(long, cache_element=Element.INT8).cache < 0.51 * long.cache


@pytest.mark.parametrize("cache_bits", [None, 8])
def test_the_plan_counts_the_cache_that_is_allocated(bundles, cache_bits):
    with Watched(bundles("ragged", "q4"), context=999, slots=3, cache_bits=cache_bits) as appliance:
        allocated = sum(buffer.nbytes for buffer in appliance.runner._cache.buffers.values())
        assert allocated == appliance._plan.cache


@pytest.mark.parametrize("geometry", ["ragged", "wide"])
def test_an_8_bit_cache_is_close_to_the_exact_one(bundles, geometry):
    def first_step(**settings):
        with Appliance(bundles(geometry), **settings) as appliance:
            events = appliance.stream(prompt_of(300), seed=0, canvas_length=256)
            return next(event for event in events if isinstance(event, Step))

    exact, small = first_step(), first_step(cache_bits=8)
    assert 0 < np.median(np.abs(np.subtract(small.entropy, exact.entropy))) < 0.05
    assert np.mean(np.equal(small.draft, exact.draft)) > 0.9
