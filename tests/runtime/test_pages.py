import numpy as np
import pytest

from gemkiln.bundle.contract import PAGE_TOKENS
from gemkiln.runtime.pages import NO_PAGE, PagePool, PageTable, pages_needed
from gemkiln_export.generated.geometry import FULL_SIZE


@pytest.mark.parametrize("window", [2, 63, 64, 65, 1024])
def test_sliding_pages_are_recycled_and_none_is_lost_or_shared(window):
    context, longest = 40_000, 300
    sizes = pages_needed(FULL_SIZE.text.model_copy(update={"window": window}), context, longest)
    assert sizes["sliding"] * PAGE_TOKENS <= window + longest + 2 * PAGE_TOKENS
    pool, random = PagePool(sizes), np.random.default_rng(window)
    table, start = PageTable(pool, window), 0
    while start < context:
        end = min(
            context, start + int(random.choice([1, 63, longest, random.integers(1, longest)]))
        )
        table.prepare(start, end)
        assert NO_PAGE not in table.pages["sliding"][max(0, start - window + 1) // PAGE_TOKENS :]
        for kind, size in sizes.items():
            held = [page for page in table.pages[kind] if page != NO_PAGE]
            assert sorted(held + pool.free[kind]) == list(range(size))
        start = end
    table.release()
    assert {kind: len(free) for kind, free in pool.free.items()} == sizes
