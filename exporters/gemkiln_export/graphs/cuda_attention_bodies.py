"""MaskedAttention and SharedAttention in standard ONNX that runs on a GPU.

Each is for one shape of heads. It writes the cache in place, copies the listed pages, and holds
the scores of one head at a time, for every row against every listed key.
"""

from collections.abc import Callable

import ml_dtypes
import numpy as np
import onnx_ir as ir

from gemkiln.bundle.contract import PAGE_TOKENS
from gemkiln_export.graphs.attention_body import ROW_DATA, TENSORS
from gemkiln_export.graphs.builder import Builder, FunctionBuilder

BF16 = ml_dtypes.bfloat16
# A key's number is its table's times this, plus its position.
TABLE_STRIDE = 1 << 32

# Given a key head, its keys and values as fp32 [key, size].
Entries = Callable[[int], list[ir.Value]]


def masked_attention_body(heads: int, kv_heads: int, size: int) -> ir.Function:
    b = FunctionBuilder("MaskedAttention", TENSORS + ROW_DATA)
    table, _, sequences, _, visible = (b.cast(b.inputs[name], np.int64) for name in ROW_DATA)
    caches = _stored(b, table, sequences, kv_heads, size)
    cached, fresh = _cached(b, caches, table, size), _fresh(b)

    def entries(head: int) -> list[ir.Value]:
        return [
            b.op("Concat", *both, axis=0) for both in zip(cached(head), fresh(head), strict=True)
        ]

    masks = _seen_in_cache(b, table, sequences, visible), _seen_in_batch(b, visible)
    mixed = _attend(b, entries, b.op("Concat", *masks, axis=1), heads, kv_heads)
    return b.finish([mixed, *caches], overload=f"{heads}x{kv_heads}x{size}")


def uncached_attention_body(heads: int, kv_heads: int, size: int) -> ir.Function:
    """For a cache of no pages."""
    b = FunctionBuilder("MaskedAttention", TENSORS + ROW_DATA)
    mask = _seen_in_batch(b, b.cast(b.inputs["visible"], np.int64))
    caches = [b.op("Identity", b.inputs[name]) for name in ("key_cache", "value_cache")]
    return b.finish([_attend(b, _fresh(b), mask, heads, kv_heads), *caches])


def shared_attention_body(heads: int, kv_heads: int, size: int) -> ir.Function:
    names = ("queries", "key_cache", "value_cache", "page_table", "visible")
    b = FunctionBuilder("SharedAttention", names)
    table, visible = (b.cast(b.inputs[name], np.int64) for name in names[3:])
    entries = _cached(b, [b.inputs[name] for name in names[1:3]], table, size)
    mask = _seen_in_cache(b, table, _numbers(b, table, 0), visible)
    mixed = _attend(b, entries, mask, heads, kv_heads)
    return b.finish([mixed], overload=f"{heads}x{kv_heads}x{size}")


def _numbers(b: Builder, like: ir.Value, axis: int) -> ir.Value:
    """0, 1, 2 and so on, for each place on one axis."""
    ones = b.op("Expand", 1, b.op("Shape", like, start=axis, end=axis + 1))
    return b.op("CumSum", ones, 0, exclusive=1)


def _stored(
    b: Builder, table: ir.Value, sequences: ir.Value, kv_heads: int, size: int
) -> list[ir.Value]:
    """So that no shape depends on data, a row that does not write repeats one that does. If none
    does, they all put back what is there.
    """
    writes = b.cast(b.inputs["writes"], np.int64)
    any_writes, writer = b.node("TopK", [b.cast(writes, np.float32), [1]], 2, "", {})
    rows = b.op("Where", b.op("Greater", writes, 0), _numbers(b, writes, 0), writer)
    positions = b.op("Gather", b.op("Mul", b.cast(b.inputs["positions"], np.int64), writes), rows)
    slots = b.op("Div", positions, PAGE_TOKENS)
    places = b.op("Sub", positions, b.op("Mul", slots, PAGE_TOKENS))
    tables = b.op("Gather", table, b.op("Gather", sequences, rows))
    pages = b.op("Max", b.op("GatherElements", tables, b.op("Unsqueeze", slots, [1]), axis=1), 0)

    def store(fresh: str, cache: str, within: np.ndarray, place_axis: int) -> ir.Value:
        """`within` has the indices of what one token has in a page, as if both were the first."""
        units, shape = np.eye(within.shape[-1], dtype=np.int64), [-1, *[1] * within.ndim]
        page, place = (
            b.op("Mul", b.op("Reshape", numbers, shape), units[axis])
            for numbers, axis in ((pages, 0), (places, place_axis))
        )
        indices = b.op("Add", b.op("Add", page, place), within)
        new = b.cast(b.op("Gather", b.inputs[fresh], rows), np.float32)
        old = b.cast(b.op("GatherND", b.inputs[cache], indices), np.float32)
        due = b.cast(b.op("Where", b.op("Greater", any_writes, 0.0), new, old), BF16)
        return b.op("ScatterND", b.inputs[cache], indices, due)

    elements = np.moveaxis(np.indices((1, kv_heads, size, 1))[:, 0, :, :, 0], 0, -1)
    return [
        store("keys", "key_cache", np.ascontiguousarray(elements), 3),
        store("values", "value_cache", np.ascontiguousarray(elements[:, 0, :3]), 2),
    ]


def _head(b: Builder, x: ir.Value, head: int) -> ir.Value:
    return b.cast(b.op("Gather", x, head, axis=1), np.float32)


def _fresh(b: Builder) -> Entries:
    return lambda head: [_head(b, b.inputs[name], head) for name in ("keys", "values")]


def _cached(b: Builder, caches: list[ir.Value], table: ir.Value, size: int) -> Entries:
    listed = b.op("Reshape", b.op("Max", table, 0), [-1])
    keys, values = (b.op("Gather", cache, listed) for cache in caches)

    def entries(head: int) -> list[ir.Value]:
        by_token = b.op("Transpose", _head(b, keys, head), perm=[0, 2, 1]), _head(b, values, head)
        return [b.op("Reshape", part, [-1, size]) for part in by_token]

    return entries


def _within(b: Builder, keys: ir.Value, ranges: ir.Value, column: int) -> ir.Value:
    begin, end = (b.op("Gather", ranges, [column + side], axis=1) for side in (0, 1))
    return b.op("And", b.op("GreaterOrEqual", keys, begin), b.op("Less", keys, end))


def _seen_in_cache(b: Builder, table: ir.Value, sequences: ir.Value, visible: ir.Value) -> ir.Value:
    """[row, key], over all tables' pages laid end to end."""

    def spaced(numbers: ir.Value, stride: int, axes: list[int]) -> ir.Value:
        return b.op("Unsqueeze", b.op("Mul", numbers, stride), axes)

    tables = spaced(_numbers(b, table, 0), TABLE_STRIDE, [1, 2])
    pages = b.op("Add", tables, spaced(_numbers(b, table, 1), PAGE_TOKENS, [1]))
    keys = b.op("Reshape", b.op("Add", pages, np.arange(PAGE_TOKENS)), [-1])
    return _within(b, keys, b.op("Add", visible, spaced(sequences, TABLE_STRIDE, [1])), 0)


def _seen_in_batch(b: Builder, visible: ir.Value) -> ir.Value:
    return _within(b, _numbers(b, visible, 0), visible, 2)


def _attend(b: Builder, entries: Entries, mask: ir.Value, heads: int, kv_heads: int) -> ir.Value:
    mixed, group = [], heads // kv_heads
    for kv_head in range(kv_heads):
        keys, values = entries(kv_head)
        # Another sequence's NaN would not be hidden by a weight of zero. Its own rows get NaN from
        # the keys.
        values = b.op("Where", b.op("Equal", b.op("Sub", values, values), 0.0), values, 0.0)
        for head in range(kv_head * group, (kv_head + 1) * group):
            scores = b.op("Gemm", _head(b, b.inputs["queries"], head), keys, transB=1)
            weights = b.op("Softmax", b.op("Where", mask, scores, -np.inf), axis=1)
            mixed.append(b.op("MatMul", weights, values))
    seen = b.op("ReduceSum", b.cast(mask, np.float32), [1])
    sees_any = b.op("Greater", seen, 0.0)
    return b.cast(b.op("Where", sees_any, b.op("Concat", *mixed, axis=1), 0.0), BF16)
