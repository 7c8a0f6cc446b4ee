"""The attention kernels, against the CPU's operators."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from gemkiln.backends.cuda.checks.running import (
    BF16_TOLERANCE,
    Arrays,
    Comparisons,
    normal,
    run_operator,
)
from gemkiln.backends.engine import Engine
from gemkiln.backends.tensors import DTYPES
from gemkiln.bundle import contract
from gemkiln.bundle.contract import PAGE_TOKENS, SCALE_BYTES

# Heads, key heads and size: the sliding layers', the global ones' and the vision tower's.
HEADS = ((4, 2, 256), (8, 1, 512), (2, 2, 72))


def check_attention(
    operator: str, gpu: Engine, cpu: Engine, random: np.random.Generator, *, has_codes: bool = False
) -> Comparisons:
    """A chunk across a page's edge beside a canvas, and one row with many keys. With more tiles
    than any GPU splits them into, a block goes through several; with one tile, none is split.
    """
    pages = random.permutation(24).astype(np.int32).reshape(2, 12)
    chunk = [(0, at, 1, max(0, at - 70), at + 1, 0, 0) for at in range(110, 131)]
    canvas = [(1, at, 0, 30, 201, 21, 40) for at in range(201, 220)]
    is_shared = operator == "SharedAttention"
    one_tile = [([(0, 50, 0, 0, 50, 0, 0)], pages[:, :1])] * is_shared
    for heads, kv_heads, size in HEADS:
        for batch, tables in (
            (chunk + canvas, pages),
            ([(1, 700, 1, 0, 701, 0, 0)], pages),
            ([(1, 8400, 0, 5, 8400, 0, 0)], np.tile(pages, 11)),
            *one_tile,
        ):
            rows = np.array(batch, np.int32)[:: 6 if is_shared else 1]
            queries = normal(random, len(rows), heads, size, spread=2 * size**-0.5)
            fresh = {name: normal(random, len(rows), kv_heads, size) for name in ("keys", "values")}
            caches = {
                "key_cache": normal(random, pages.size, kv_heads, size, PAGE_TOKENS),
                "value_cache": normal(random, pages.size, kv_heads, PAGE_TOKENS, size),
            }
            if has_codes:
                caches = {name: _as_codes(cache, size, random) for name, cache in caches.items()}
            data = {"page_table": tables, "positions": rows[:, 1], "sequences": rows[:, 0]}
            data |= {"writes": rows[:, 2], "visible": rows[:, 3:]}
            updated = {contract.updated(name): cache for name, cache in caches.items()}
            if is_shared:
                fresh, updated = {}, {}
                data = {"page_table": tables[rows[:, 0]], "visible": rows[:, 3:5]}

            def run(engine: Engine, given: Arrays, rest: Arrays, changed: Arrays) -> Arrays:
                dtype = DTYPES[contract.activations(engine.target)]
                typed = {name: array.astype(dtype) for name, array in given.items()}
                mixed = typed["queries"].reshape(len(typed["queries"]), -1)
                return run_operator(
                    engine, operator, {**typed, **rest}, {"output": mixed, **changed}
                )

            arguments = {"queries": queries, **fresh}, caches | data, updated
            found, due = run(gpu, *arguments), run(cpu, *arguments)
            for name in due:
                tolerance = 0 if name in updated else BF16_TOLERANCE
                yield f"{name} at head size {size}", found[name], due[name], tolerance


def check_8_bit_cache(gpu: Engine, cpu: Engine, random: np.random.Generator) -> Comparisons:
    for operator in ("MaskedAttention", "SharedAttention"):
        yield from check_attention(operator, gpu, cpu, random, has_codes=True)


def _as_codes(cache: NDArray[Any], size: int, random: np.random.Generator) -> NDArray[np.int8]:
    """A cache of that shape in 8 bits: each head's codes, and then a scale for each slot."""
    heads = cache.shape[:2]
    codes = random.integers(-127, 128, (*heads, size * PAGE_TOKENS), np.int8)
    scales = random.uniform(0.005, 0.02, (*heads, PAGE_TOKENS)).astype(np.float32)
    shape = [length + SCALE_BYTES * (length == size) for length in cache.shape[2:]]
    return np.concatenate([codes, scales.view(np.int8)], axis=2).reshape(*heads, *shape)
