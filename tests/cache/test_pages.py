import numpy as np
import pytest

from gemkiln.bundle.contract import NO_PAGE, PAGE_TOKENS
from gemkiln.cache.pages import PagePool, PageTable, pages_needed
from gemkiln.cache.prefixes import PrefixCache
from gemkiln_export.generated.geometry import FULL_SIZE


def sizes_for(window, context, longest, slots):
    return pages_needed(
        FULL_SIZE.text.model_copy(update={"window": window}), context, longest, slots
    )


@pytest.mark.parametrize("window", [2, 63, 64, 65, 1024])
def test_sliding_pages_are_recycled_and_none_is_lost_or_shared(window):
    context, longest = 40_000, 300
    sizes = sizes_for(window, context, longest, 1)
    assert sizes["sliding"] == sizes_for(window, 262_144, longest, 1)["sliding"]
    pool, random = PagePool(sizes), np.random.default_rng(window)
    table, start = PageTable(pool, window), 0
    while start < context:
        end = min(
            context, start + int(random.choice([1, 63, longest, random.integers(1, longest)]))
        )
        table.prepare(start, end)
        assert NO_PAGE not in table.pages["sliding"][max(0, start - window + 1) // PAGE_TOKENS :]
        assert sizes["sliding"] - len(pool.free["sliding"]) <= (window + longest) / PAGE_TOKENS + 4
        for kind, size in sizes.items():
            held = [page for page in table.pages[kind] if page != NO_PAGE]
            assert sorted(held + pool.free[kind]) == list(range(size))
        start = end
    table.release()
    assert {kind: len(free) for kind, free in pool.free.items()} == sizes


@pytest.mark.parametrize("window, slots", [(2, 1), (64, 3), (100, 2), (700, 4)])
def test_whatever_is_shared_or_evicted_each_sequence_sees_its_own_history(window, slots):
    """Each slot of a page holds a digest of all that came before it, as a real key does."""
    context, longest, random = 1500, 200, np.random.default_rng(window)
    sizes = sizes_for(window, context, longest, slots)
    memory = {kind: np.zeros((size, PAGE_TOKENS), np.int64) for kind, size in sizes.items()}
    pool = PagePool(sizes)
    cache = PrefixCache(
        pool, window, lambda kind, a, b: memory[kind].__setitem__(b, memory[kind][a])
    )
    past, running, reused = [np.zeros(0, np.int64)], [], 0
    for _ in range(3000):
        if len(running) < slots:
            earlier = past[random.integers(len(past))]
            opening = earlier[: max(0, len(earlier) - random.choice([0, 0, 5, 130, 900]))]
            keys = np.append(opening, random.integers(1 << 40, size=random.integers(1, 500)))[
                :context
            ]
            past, match = [*past[-8:], keys], cache.match(keys)
            running.append([keys, match.table, match.cached])
            reused += match.cached > 0
        keys, table, start = entry = running.pop(random.integers(len(running)))
        entry[2] = end = min(len(keys), start + random.integers(1, longest + 1))
        table.prepare(start, end)
        for kind, pages in table.pages.items():
            seen = np.arange(max(0, start - window + 1) if kind == "sliding" else 0, end)
            places, digests = np.array(pages)[seen // PAGE_TOKENS], keys.cumsum()[seen]
            assert NO_PAGE not in places
            new = seen >= start
            memory[kind][places[new], seen[new] % PAGE_TOKENS] = digests[new]
            np.testing.assert_array_equal(memory[kind][places, seen % PAGE_TOKENS], digests)
        if end == len(keys) or random.random() < 0.1:
            cache.remember(keys[:end], table)
        table.release() if end == len(keys) else running.append(entry)
    assert reused > 200
    for _, table, _ in running:
        table.release()
    while pool.reclaim():
        pass
    assert {kind: sorted(free) for kind, free in pool.free.items()} == {
        kind: list(range(size)) for kind, size in sizes.items()
    }
