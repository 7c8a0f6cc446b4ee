"""Sample and Draw in standard ONNX that runs on a GPU, with the kernels' random numbers.

TopK stands in for ArgMax and ReduceMax, which may need cuDNN there.
"""

import ml_dtypes
import numpy as np
import onnx_ir as ir

from gemkiln.bundle import contract
from gemkiln.bundle.contract import DRAW_BLOCK
from gemkiln_export.graphs.builder import Builder, FunctionBuilder, ModelBuilder
from gemkiln_export.graphs.sample_body import SETTINGS, TINY, soft_capped, waiting_times

SAMPLE_SETTINGS = tuple(name for name in SETTINGS if name != "dropped_mass")


def draw(b: ModelBuilder, logits: ir.Value, vocabulary: int) -> ir.Value:
    settings = (b.inputs[port.name] for port in contract.draw_ports(vocabulary))
    return b.call(draw_body, (vocabulary,), logits, *settings)[0]


def sample_body(vocabulary: int) -> ir.Function:
    b = FunctionBuilder("Sample", ("logits", *SAMPLE_SETTINGS))
    temperature, *shaping = (b.op("Unsqueeze", b.inputs[name], [1]) for name in SAMPLE_SETTINGS)
    logits, argmax = _below_peak(b, soft_capped(b, b.cast(b.inputs["logits"], np.float32)))
    logs = b.op("LogSoftmax", b.op("Div", logits, b.op("Max", temperature, TINY)), axis=1)
    probabilities = b.op("Exp", logs)
    terms = b.op("Mul", probabilities, b.op("Max", logs, -200.0))
    entropy = b.op("Neg", b.op("ReduceSum", terms, [1], keepdims=0))
    ids = _ids(b, argmax), _drawn(b, logits, argmax, vocabulary, *shaping)
    attributes = [ir.Attr("soft_cap", ir.AttributeType.FLOAT, None)]
    return b.finish([*ids, entropy, b.cast(probabilities, ml_dtypes.bfloat16)], attributes)


def draw_body(vocabulary: int) -> ir.Function:
    *settings, allowed = (port.name for port in contract.draw_ports(vocabulary))
    b = FunctionBuilder("Draw", ("logits", *settings, allowed))
    shaping = [b.op("Unsqueeze", b.inputs[name], [1]) for name in settings]
    logits, argmax = _below_peak(b, _masked(b, b.inputs["logits"], b.inputs[allowed], vocabulary))
    return b.finish([_drawn(b, logits, argmax, vocabulary, *shaping)])


def _masked(b: Builder, logits: ir.Value, allowed: ir.Value, vocabulary: int) -> ir.Value:
    rows = b.op("Shape", logits, end=1)
    everything = b.op("Unsqueeze", b.op("Expand", np.int32(-1), rows), [1])
    everything = b.op("Expand", everything, [1, contract.mask_words(vocabulary)])
    words = b.op("Slice", b.op("Concat", allowed, everything, axis=0), [0], rows, [0])
    words = b.op("Unsqueeze", b.cast(words, np.uint32), [2])
    shifted = b.op("Div", words, np.uint32(1) << np.arange(32, dtype=np.uint32))
    even = b.op("Mul", b.op("Div", shifted, np.uint32(2)), np.uint32(2))
    forbidden = b.op("Reshape", b.op("Equal", shifted, even), [0, -1])
    return b.op("Where", b.op("Slice", forbidden, [0], [vocabulary], [1]), -np.inf, logits)


def _top(b: Builder, values: ir.Value, count: int = 1) -> tuple[ir.Value, ir.Value]:
    best, places = b.node("TopK", [values, [count]], 2, "", {"axis": 1})
    return best, places


def _below_peak(b: Builder, logits: ir.Value) -> tuple[ir.Value, ir.Value]:
    peak, argmax = _top(b, logits)
    return b.op("Sub", logits, peak), argmax


def _ids(b: Builder, column: ir.Value) -> ir.Value:
    return b.cast(b.op("Squeeze", column, [1]), np.int32)


def _drawn(
    b: Builder, logits: ir.Value, argmax: ir.Value, vocabulary: int, *shaping: ir.Value
) -> ir.Value:
    temperature, top_k, top_p, counters = shaping
    blocks = -(-vocabulary // DRAW_BLOCK)
    weights = b.op("Exp", b.op("Div", logits, b.op("Max", temperature, TINY)))
    weights = b.op("Pad", weights, [0, 0, 0, blocks * DRAW_BLOCK - vocabulary])
    floor = _least_kept(b, _top(b, weights, blocks * DRAW_BLOCK)[0], vocabulary, top_k, top_p)
    weights = b.op("Where", b.op("Less", weights, floor), 0.0, weights)
    weights = b.op("Reshape", weights, [0, blocks, DRAW_BLOCK])

    def race(entrants: ir.Value, numbers: range) -> ir.Value:
        waiting = waiting_times(b, b.op("Add", counters, np.array(numbers, np.uint64)))
        winner = _top(b, b.op("Div", entrants, waiting))[1]
        return b.op("Clip", winner, 0, len(numbers) - 1)  # whatever NaN does to TopK

    masses = b.op("ReduceSum", weights, [2], keepdims=0)
    block = race(masses, range(DRAW_BLOCK, DRAW_BLOCK + blocks))
    within = race(b.op("GatherND", weights, block, batch_dims=1), range(DRAW_BLOCK))
    drawn = b.op("Min", b.op("Add", b.op("Mul", block, DRAW_BLOCK), within), vocabulary - 1)
    return _ids(b, b.op("Where", b.op("Greater", temperature, 0.0), drawn, argmax))


def _least_kept(
    b: Builder, ranked: ir.Value, vocabulary: int, top_k: ir.Value, top_p: ir.Value
) -> ir.Value:
    """The least weight in the top k, and then in the top p of what is left."""
    # A top_k of 0 becomes index -1, the least weight of all.
    last = b.op("Sub", b.op("Min", b.cast(top_k, np.int64), vocabulary), 1)
    floor = b.op("GatherElements", ranked, last, axis=1)
    ranked = b.op("Where", b.op("Less", ranked, floor), 0.0, ranked)
    # In two levels, since the time of CumSum on a GPU can grow with the square of its length.
    blocks = b.op("Reshape", ranked, [0, -1, DRAW_BLOCK])
    later = b.op("CumSum", b.op("ReduceSum", blocks, [2]), 1, reverse=1, exclusive=1)
    tails = b.op("Reshape", b.op("Add", b.op("CumSum", blocks, 2, reverse=1), later), [0, -1])
    spare = b.op("Mul", b.op("Sub", 1.0, top_p), b.op("ReduceSum", ranked, [1]))
    kept = b.op("Where", b.op("Greater", tails, spare), ranked, 1.0)
    return b.op("Neg", _top(b, b.op("Neg", kept))[0])
