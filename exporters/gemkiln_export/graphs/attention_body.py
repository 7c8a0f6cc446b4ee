"""MaskedAttention in standard ONNX: the kernel's reference, and its stand-in where there is none.

It copies the cache and holds every score, so it suits small inputs.
"""

import numpy as np
import onnx_ir as ir

from gemkiln.bundle.contract import PAGE_TOKENS
from gemkiln_export.graphs.builder import Builder, FunctionBuilder

FLOAT, INT64 = ir.DataType.FLOAT, ir.DataType.INT64
TENSORS = ("queries", "keys", "values", "key_cache", "value_cache")
ROW_DATA = ("page_table", "positions", "sequences", "writes", "visible")


def attention_body() -> ir.Function:
    b = FunctionBuilder("MaskedAttention", TENSORS + ROW_DATA)
    queries, keys, values, key_cache, value_cache = (b.inputs[name] for name in TENSORS)
    table, positions, sequences, writes, visible = (
        b.op("Cast", b.inputs[name], to=INT64) for name in ROW_DATA
    )
    writers = b.op("Reshape", b.op("NonZero", writes), [-1])
    slots = _slots(b, table, b.op("Gather", sequences, writers), b.op("Gather", positions, writers))
    mask = _mask(b, table, sequences, visible)
    head_shape = b.op("Shape", keys, start=1)

    def store(fresh: ir.Value, cache: ir.Value, order: list[int]) -> tuple[ir.Value, ir.Value]:
        """Returns every listed page's entries followed by the batch's, and the updated cache."""
        fresh = b.op("Cast", b.op("CastLike", fresh, cache), to=FLOAT)
        pages = b.op("Transpose", b.op("Cast", cache, to=FLOAT), perm=order)
        pages = b.op("ScatterND", pages, slots, b.op("Gather", fresh, writers))
        listed = b.op("Gather", pages, b.op("Max", table, 0))
        listed = b.op("Reshape", listed, b.op("Concat", [-1], head_shape, axis=0))
        restored = b.op("Transpose", pages, perm=np.argsort(order).tolist())
        return b.op("Concat", listed, fresh, axis=0), b.op("CastLike", restored, cache)

    all_keys, key_cache = store(keys, key_cache, [0, 3, 1, 2])
    all_values, value_cache = store(values, value_cache, [0, 2, 1, 3])
    # An unused slot may hold NaN, which a weight of zero would not hide.
    used = b.op("ReduceMax", b.op("Cast", mask, to=FLOAT), [0], keepdims=0)
    all_values = b.op(
        "Where", b.op("Unsqueeze", b.op("Greater", used, 0.0), [1, 2]), all_values, 0.0
    )

    kv_heads, size = b.op("Shape", keys, start=1, end=2), b.op("Shape", keys, start=2)
    grouped = b.op("Reshape", queries, b.op("Concat", [0], kv_heads, [-1], size, axis=0))
    grouped = b.op("Transpose", grouped, perm=[1, 2, 0, 3])  # [kv head, group, row, size]
    all_keys = b.op("Unsqueeze", b.op("Transpose", all_keys, perm=[1, 2, 0]), [1])
    all_values = b.op("Unsqueeze", b.op("Transpose", all_values, perm=[1, 0, 2]), [1])
    scores = b.op("Where", mask, b.op("MatMul", grouped, all_keys), -np.inf)
    weights = b.op("Where", mask, b.op("Softmax", scores, axis=-1), 0.0)
    mixed = b.op("Transpose", b.op("MatMul", weights, all_values), perm=[2, 0, 1, 3])
    return b.finish([b.op("Reshape", mixed, [0, -1]), key_cache, value_cache])


def _slots(b: Builder, table: ir.Value, sequences: ir.Value, positions: ir.Value) -> ir.Value:
    """The (page, place in it) of each position."""
    entries = b.op("Mul", sequences, b.op("Shape", table, start=1))
    entries = b.op("Add", entries, b.op("Div", positions, PAGE_TOKENS))
    pages = b.op("Gather", b.op("Reshape", table, [-1]), entries)
    places = b.op("Mod", positions, PAGE_TOKENS)
    return b.op("Concat", b.op("Unsqueeze", pages, [1]), b.op("Unsqueeze", places, [1]), axis=1)


def _mask(b: Builder, table: ir.Value, sequences: ir.Value, visible: ir.Value) -> ir.Value:
    """[row, key], over all sequences' pages laid end to end and then the batch."""

    def within(keys: ir.Value, column: int) -> ir.Value:
        begin, end = (b.op("Gather", visible, [column + side], axis=1) for side in (0, 1))
        return b.op("And", b.op("GreaterOrEqual", keys, begin), b.op("Less", keys, end))

    span = b.op("Mul", b.op("Shape", table, start=1), PAGE_TOKENS)
    cached = b.op("Range", 0, b.op("Mul", b.op("Size", table), PAGE_TOKENS), 1)
    positions = b.op("Sub", cached, b.op("Unsqueeze", b.op("Mul", sequences, span), [1]))
    rows = b.op("Range", 0, b.op("Size", sequences), 1)
    return b.op("Concat", within(positions, 0), within(rows, 2), axis=1)
