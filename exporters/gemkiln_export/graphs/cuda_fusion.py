"""Joins each residual sum with the norms around it, so that a family can write them plainly."""

import numpy as np
import onnx_ir as ir

from gemkiln_export.graphs.builder import ModelBuilder, Operand
from gemkiln_export.graphs.cuda_row_bodies import BF16, add_norm_body

NORM = "RMSNormalization"


def fuse_norms(b: ModelBuilder, width: int, epsilon: float) -> None:
    """`(x + norm(y)) * scalar`, and a norm of that, become one AddNorm. The last sum comes first,
    so that a norm between two sums goes to the later one, which could not be fused without it.
    """
    for add in [node for node in reversed(b.graph) if node.op_type == "Add"]:
        residual, added = add.inputs
        norm = added.producer() if added else None
        if not (residual and norm and norm.op_type == NORM and _only_user(norm) is add):
            continue
        fused, scalars = [norm, add], _scalars_after(add)
        fused += scalars[0] if scalars else []
        total = fused[-1].outputs[0]
        norms = (user for user in total.consumers() if user.op_type == NORM)
        following = next((n for n in norms if not n.outputs[0].is_graph_output()), None)
        outputs = b.call(
            add_norm_body,
            (),
            residual,
            *_inputs(norm),
            _inputs(following)[1] if following else np.ones(width, BF16),
            *(scalars[1] if scalars else (np.ones(1, BF16), np.zeros((1, 1), np.int32))),
            epsilon=epsilon,
        )
        total.replace_all_uses_with(outputs[0])
        if following:
            following.outputs[0].replace_all_uses_with(outputs[1])
            fused.append(following)
        b.graph.remove(fused, safe=True)
    b.graph.sort()


def _scalars_after(add: ir.Node) -> tuple[list[ir.Node], list[Operand]] | None:
    """The nodes that scale a sum by one number, or by one for each kind of row; and the numbers
    with the rows' kinds.
    """
    product = _only_user(add)
    if not (product and product.op_type == "Mul"):
        return None
    factor = _inputs(product)[1]
    if factor.is_initializer() and factor.shape == [1]:
        return [product], [factor, np.zeros((1, 1), np.int32)]
    lookup = factor.producer()
    if lookup and lookup.op_type == "Gather" and _only_user(lookup) is product:
        return [lookup, product], [*_inputs(lookup)]
    return None


def _only_user(node: ir.Node) -> ir.Node | None:
    users = node.outputs[0].consumers()
    return users[0] if len(users) == 1 else None


def _inputs(node: ir.Node) -> list[ir.Value]:
    return [value for value in node.inputs if value is not None]
