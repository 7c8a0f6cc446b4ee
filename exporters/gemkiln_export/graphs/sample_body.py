"""Sample in standard ONNX, with the kernel's random numbers and an exact soft embedding."""

import numpy as np
import onnx_ir as ir

from gemkiln.bundle.contract import DRAW_BLOCK, NOISE_KEY
from gemkiln_export.graphs.builder import Builder, FunctionBuilder

TYPES = ir.DataType
SETTINGS = ("temperature", "draw_temperature", "top_k", "top_p", "counters", "dropped_mass")
TINY = 1e-30
HALF = np.uint64(1 << 32)


def sample_body(screened: bool = False) -> ir.Function:
    """Only the kernel reads the screen."""
    b = FunctionBuilder("Sample", ("hidden", "table", *SETTINGS, *["screen"] * screened))
    temperature, draw_temperature, top_k, top_p, counters, dropped_mass = (
        b.op("Unsqueeze", b.inputs[name], [1]) for name in SETTINGS
    )
    table = b.op("Cast", b.inputs["table"], to=TYPES.FLOAT)
    logits = soft_capped(b, b.op("Gemm", b.inputs["hidden"], table, transB=1))
    argmax = b.op("ArgMax", logits, axis=1)
    logits = b.op("Sub", logits, b.op("ReduceMax", logits, [1]))

    logs = b.op("LogSoftmax", b.op("Div", logits, b.op("Max", temperature, TINY)), axis=1)
    probabilities = b.op("Exp", logs)
    terms = b.op("Mul", probabilities, b.op("Max", logs, -200.0))
    entropy = b.op("Neg", b.op("ReduceSum", terms, [1], keepdims=0))
    soft = b.op("Where", b.op("Less", dropped_mass, 1.0), b.op("MatMul", probabilities, table), 0.0)

    weights = b.op("Exp", b.op("Div", logits, b.op("Max", draw_temperature, TINY)))
    drawn = _draw(b, _shape(b, weights, top_k, top_p), counters)
    drawn = b.op("Where", b.op("Greater", draw_temperature, 0.0), drawn, argmax)
    ids = [b.op("Cast", b.op("Squeeze", value, [1]), to=TYPES.INT32) for value in (argmax, drawn)]
    attributes = [
        ir.Attr("soft_cap", ir.AttributeType.FLOAT, None),
        ir.Attr("allow_bf16", ir.AttributeType.INT, None),
    ]
    return b.finish([*ids, entropy, soft], attributes)


def soft_capped(b: Builder, logits: ir.Value) -> ir.Value:
    cap = b.op(
        "Constant", value_float=ir.RefAttr("value_float", "soft_cap", ir.AttributeType.FLOAT)
    )
    capped = b.op("Mul", b.op("Tanh", b.op("Div", logits, cap)), cap)
    return b.op("Where", b.op("Greater", cap, 0.0), capped, logits)


def _shape(b: Builder, weights: ir.Value, top_k: ir.Value, top_p: ir.Value) -> ir.Value:
    """Zeroes the weights outside the top k, and then outside the top p of what is left."""
    size = b.op("Shape", weights, start=1)
    ranked = b.node("TopK", [weights, size], 2, "", {"axis": 1})[0]
    # A top_k of 0 becomes index -1, the least likely token.
    last = b.op("Sub", b.op("Min", b.op("Cast", top_k, to=TYPES.INT64), size), 1)
    floor = b.op("GatherElements", ranked, last, axis=1)
    ranked = b.op("Where", b.op("Less", ranked, floor), 0.0, ranked)
    tails = b.op("CumSum", ranked, 1, reverse=1)
    spare = b.op("Mul", b.op("Sub", 1.0, top_p), b.op("ReduceSum", ranked, [1]))
    floor = b.op("ReduceMin", b.op("Where", b.op("Greater", tails, spare), ranked, 1.0), [1])
    return b.op("Where", b.op("Less", weights, floor), 0.0, weights)


def _draw(b: Builder, weights: ir.Value, counters: ir.Value) -> ir.Value:
    padding = b.op("Mod", b.op("Neg", b.op("Shape", weights, start=1)), DRAW_BLOCK)
    padded = b.op("Pad", weights, b.op("Concat", [0, 0, 0], padding, axis=0))
    blocks = b.op("Reshape", padded, [0, -1, DRAW_BLOCK])
    masses = b.op("ReduceSum", blocks, [2], keepdims=0)
    block = _race(b, masses, b.op("Add", counters, np.uint64(DRAW_BLOCK)))
    within = _race(b, b.op("GatherND", blocks, block, batch_dims=1), counters)
    return b.op("Add", b.op("Mul", block, DRAW_BLOCK), within)


def _race(b: Builder, weights: ir.Value, counters: ir.Value) -> ir.Value:
    entries = b.op("Range", 0, b.op("Squeeze", b.op("Shape", weights, start=1)), 1)
    waiting = waiting_times(b, b.op("Add", counters, b.op("Cast", entries, to=TYPES.UINT64)))
    return b.op("ArgMax", b.op("Div", weights, waiting), axis=1)


def waiting_times(b: Builder, counters: ir.Value) -> ir.Value:
    bits = _random_bits(b, counters)
    uniform = b.op("Add", b.op("Cast", bits, to=TYPES.DOUBLE), np.float64(0.5))
    survival = b.op("Sub", np.float64(1), b.op("Mul", uniform, np.float64(2**-32)))
    return b.op("Cast", b.op("Neg", b.op("Log", survival)), to=TYPES.FLOAT)


def _random_bits(b: Builder, counters: ir.Value) -> ir.Value:
    first = b.op("Mul", counters, np.uint64(NOISE_KEY))
    second = b.op("Add", first, np.uint64(NOISE_KEY))
    state = first
    for addend in (first, second, first):
        state = b.op("Add", b.op("Mul", state, state), addend)
        state = b.op("Add", b.op("Mul", state, HALF), b.op("Div", state, HALF))
    return b.op("Div", b.op("Add", b.op("Mul", state, state), second), HALF)
