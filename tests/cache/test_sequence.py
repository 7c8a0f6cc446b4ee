"""The pool, the sequences in it and the prefix cache, against a model of what each page holds."""

from collections import Counter
from functools import partial

import numpy as np
import pytest

from gemkiln.bundle.contract import NO_PAGE, PAGE_TOKENS
from gemkiln.cache.paged_keys import PagedKeys, empty_sequence, most_pages
from gemkiln.cache.pool import PagePool, PoolFullError
from gemkiln.cache.prefixes import PrefixCache, common_length
from gemkiln.cache.sequence import SequenceState
from gemkiln.scheduler.memory.pool_sizes import PoolSizes


def sizes_for(windows, context, step, slots=1):
    return PoolSizes(windows, dict.fromkeys(windows, 1), context, slots, step)


def assert_accounted(pool, running, remembered):
    for kind, size in pool.sizes.items():
        users, others = (
            Counter(page for state in states for page in state.pages(kind) if page != NO_PAGE)
            for states in (running, remembered)
        )
        holders = users + others
        assert sorted([*holders, *pool.free[kind]]) == list(range(size))
        assert pool.holders[kind] == [holders[page] for page in range(size)]
        assert pool.users[kind] == [users[page] for page in range(size)]
        assert pool.in_use[kind] == len(users)
        assert sum(state.size[kind] for state in running) == users.total()


@pytest.mark.parametrize("window", [2, 63, 64, 65, 1024])
def test_one_sequence_fills_the_context_in_the_least_pool_within_the_growth_it_stated(window):
    windows, context, step = {"sliding": window, "global": None}, 40_000, 300
    sizes = sizes_for(windows, context, step).least
    assert sizes["sliding"] == sizes_for(windows, 262_144, step).least["sliding"]
    pool, random = PagePool(sizes, None), np.random.default_rng(window)
    sequence = empty_sequence(pool, windows)
    growth = sequence.growth(context, step)
    while (start := sequence.length) < context:
        end = min(context, start + int(random.choice([1, 63, step, random.integers(1, step)])))
        sequence.reserve(end)
        assert NO_PAGE not in sequence.pages("sliding")[max(0, start - window + 1) // PAGE_TOKENS :]
        assert all(pool.in_use[kind] <= growth[kind] for kind in windows)
        sequence.commit(end)
        assert sequence.size["sliding"] <= most_pages(window, context)
    sequence.release()
    assert_accounted(pool, [], [])


@pytest.mark.parametrize("window, room", [(2, 0), (64, 90), (100, 0), (700, 90)])
def test_whatever_is_shared_rolled_back_or_evicted_each_sequence_sees_its_own_history(window, room):
    """Each slot of a page holds a digest of all that came before it, as a real key does. The third
    kind stands for a drafter with a window of its own.
    """
    windows = {"sliding": window, "global": None, "drafter": 3 * window}
    context, step, random = 1500, 200, np.random.default_rng(window)
    sizes = sizes_for(windows, context, step, 4).within(room)
    memory = {kind: np.zeros((size, PAGE_TOKENS), np.int64) for kind, size in sizes.items()}
    pool = PagePool(sizes, lambda kind, a, b: memory[kind].__setitem__(b, memory[kind][a]))
    cache = PrefixCache(pool, partial(empty_sequence, pool, windows), 12)
    past, running, seen = [np.zeros(0, np.int64)], [], Counter()

    def write(keys, sequence, end):
        start = sequence.length
        for kind, reach in windows.items():
            visible = np.arange(max(0, start - reach + 1) if reach else 0, end)
            places = np.array(sequence.pages(kind))[visible // PAGE_TOKENS]
            assert NO_PAGE not in places
            digests, new = keys.cumsum()[visible], visible >= start
            memory[kind][places[new], visible[new] % PAGE_TOKENS] = digests[new]
            assert (memory[kind][places, visible % PAGE_TOKENS] == digests).all()

    for _ in range(1500):
        if not running or (len(running) < 4 and random.random() < 0.12):
            earlier = past[random.integers(len(past))]
            opening = earlier[: max(0, len(earlier) - random.choice([0, 0, 5, 130, 900]))]
            keys = np.append(opening[: context - 300], random.integers(1 << 40, size=300))
            keys = keys[: len(keys) - random.integers(299)]
            cache.count_request()
            past, sequence = [*past[-4:], keys], cache.match(keys[:-1]).state
            running.append((keys, sequence))
            seen["reused"] += sequence.length > 0
        keys, sequence = running[index := random.integers(len(running))]
        start = sequence.length
        end = min(len(keys), start + random.integers(1, step + 1))
        try:
            sequence.reserve(end)
        except PoolFullError:
            assert len(running) > 1, "a request that is alone must never lack a page"
            assert any(pool.in_use[kind] == size for kind, size in sizes.items())
            running.pop()[1].release()
            seen["full"] += 1
            continue
        kept = end if random.random() < 0.7 else random.integers(start + 1, end + 1)
        write(np.append(keys[:kept], random.integers(1 << 40, size=end - kept)), sequence, end)
        sequence.commit(kept)
        sequence.roll_back(kept)
        if kept == len(keys) or random.random() < 0.3:
            cache.remember(keys[:kept], sequence, random.choice(["shared", "prompt", "reply"]))
        if kept == len(keys):
            running.pop(index)[1].release()
        elif random.random() < 0.1 and sequence.resume_point(kept - 1):
            sequence.roll_back(kept - 1)  # and goes on with other tokens than it has shared
            running[index] = np.append(keys[: kept - 1], keys[kept - 1 :] + 1), sequence
            seen["rewritten"] += 1
        assert_accounted(pool, [state for _, state in running], [p.state for p in cache.prefixes])
    assert min(seen["reused"], seen["full"], seen["rewritten"]) > 5, seen
    for _, sequence in running:
        sequence.release()
    while pool.reclaim("global"):
        pass
    assert_accounted(pool, [], [])


def test_a_part_that_resumes_only_at_snapshots_decides_where_the_whole_sequence_does():
    class Snapshots(PagedKeys):
        def resume_point(self, length):
            return max(point for point in (0, 100, 900) if point <= length)

    pool = PagePool({"sliding": 20, "recurrent": 20}, None)
    parts = {
        "sliding": PagedKeys(pool, "sliding", 64),
        "recurrent": Snapshots(pool, "recurrent", None),
    }
    sequence = SequenceState(parts)
    sequence.reserve(1000)
    sequence.commit(1000)
    assert sequence.resume_point(990) == 900
    assert sequence.resume_point(890) == 0  # the sliding pages before position 100 are gone


def test_a_prefix_is_not_forgotten_for_pages_that_a_running_request_keeps_in_use():
    pool = PagePool({"global": 4}, None)
    cache = PrefixCache(pool, partial(empty_sequence, pool, {"global": None}), 9)
    keys = np.arange(4 * PAGE_TOKENS)
    sequence = cache.match(keys).state
    sequence.reserve(len(keys))
    sequence.commit(len(keys))
    cache.remember(keys, sequence, "prompt")
    with pytest.raises(PoolFullError):
        cache.match(keys + 1).state.reserve(1)
    assert cache.match(keys).state.length == len(keys)


@pytest.mark.parametrize("at", [0, 1, 1023, 1024, 1025, 9215, 9216, 19_999])
def test_the_common_length_is_exact_across_its_blocks(at):
    one, other = np.arange(20_000), np.arange(20_001)
    assert common_length(one, other) == 20_000
    other[at] = -1
    assert common_length(one, other) == at
