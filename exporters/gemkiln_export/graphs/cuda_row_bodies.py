"""The fused operators between a layer's products, in standard ONNX that runs on a GPU."""

import ml_dtypes
import numpy as np
import onnx_ir as ir

from gemkiln_export.graphs.builder import Builder, FunctionBuilder, Operand

BF16 = ml_dtypes.bfloat16
FLOAT, INT = ir.AttributeType.FLOAT, ir.AttributeType.INT


def add_norm_body() -> ir.Function:
    names = ("residual", "update", "weight", "next_weight", "scalars", "kinds")
    b = FunctionBuilder("AddNorm", names)
    residual, update, weight, next_weight, scalars, kinds = b.inputs.values()
    total = b.op("Add", residual, _normed(b, update, weight))
    total = b.op("Mul", total, b.op("Gather", scalars, kinds))
    return b.finish([total, _normed(b, total, next_weight)], [ir.Attr("epsilon", FLOAT, None)])


def norm_heads_body(size: int, span: int) -> ir.Function:
    """A head has a part of `span` dimensions for each coordinate, which RotaryEmbedding takes for
    a sequence.
    """
    names = ("queries", "keys", "values", "query_weight", "key_weight", "cosines", "sines")
    b = FunctionBuilder("NormHeads", names)
    queries, keys, values, query_weight, key_weight, *angles = b.inputs.values()

    def normed(x: ir.Value, weight: Operand) -> ir.Value:
        return _normed(b, b.op("Reshape", x, [0, -1, size]), weight)

    def turned(x: ir.Value) -> ir.Value:
        parts = b.op("RotaryEmbedding", b.op("Reshape", x, [0, 0, -1, span]), *angles)
        return b.op("Reshape", parts, [0, 0, size])

    heads = [turned(normed(queries, query_weight)), turned(normed(keys, key_weight))]
    heads.append(normed(values, np.ones(size, BF16)))
    return b.finish(heads, [ir.Attr("epsilon", FLOAT, None)], f"{size}x{span}")


def gated_gelu_body() -> ir.Function:
    b = FunctionBuilder("GatedGelu", ("gate", "up"))
    # The stock kernel computes in its input's type, and in bf16 a negative gate cancels badly.
    opened = b.op("Gelu", b.cast(b.inputs["gate"], np.float32), approximate="tanh")
    return b.finish([b.op("Mul", b.cast(opened, BF16), b.inputs["up"])])


def route_body(chosen: int) -> ir.Function:
    """Chooses in fp32, and gives bf16 logits that leave the expert operator no other choice. They
    are relative to the best one's, so that rounding moves the largest weights least.
    """
    b = FunctionBuilder("Route", ("logits",))
    logits = b.inputs["logits"]
    best, routes = b.node("TopK", [logits, [chosen]], 2, "", {})
    first, last = (b.op("Gather", best, [place], axis=1) for place in (0, chosen - 1))
    passed_over = b.op("Constant", value_float=ir.RefAttr("value_float", "passed_over", FLOAT))
    # NaN fails the comparison, and so never reaches the operator's own choice of experts.
    is_chosen = b.op("GreaterOrEqual", logits, last)
    kept = b.op("Where", is_chosen, b.op("Sub", logits, first), passed_over)
    attributes = [ir.Attr("chosen", INT, None), ir.Attr("passed_over", FLOAT, None)]
    return b.finish([b.cast(kept, BF16), b.cast(routes, np.int32)], attributes, str(chosen))


def soft_embedding_body() -> ir.Function:
    """The body drops no probability."""
    b = FunctionBuilder("SoftEmbedding", ("probabilities", "table"))
    return b.finish([b.op("MatMul", *b.inputs.values())], [ir.Attr("dropped_mass", FLOAT, None)])


def _normed(b: Builder, x: ir.Value, weight: Operand) -> ir.Value:
    epsilon = ir.RefAttr("epsilon", "epsilon", FLOAT)
    return b.op("RMSNormalization", x, weight, axis=-1, epsilon=epsilon)
