"""Graphs that are made or altered when a model loads, and not at export."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from gemkiln.bundle.blocks import LAYER_INPUT
from gemkiln.bundle.contract import IR_VERSION, OPSETS, STOCK_DOMAIN, Signature


def small_graph(nodes: Sequence[Any], signature: Signature, weights: Sequence[Any] = ()) -> bytes:
    """A serialised model of the given onnx nodes and tensors."""
    from onnx import helper  # slow, and a server on the CPU may never need it

    inputs, outputs = (
        [helper.make_tensor_value_info(port.name, port.element, port.shape) for port in ports]
        for ports in (signature.inputs, signature.outputs)
    )
    model = helper.make_model(
        helper.make_graph(nodes, "small", inputs, outputs, weights),
        ir_version=IR_VERSION,
        opset_imports=[helper.make_opsetid(*o) for o in (*OPSETS.items(), (STOCK_DOMAIN, 1))],
    )
    return bytes(model.SerializeToString())


def retyped_graph(path: Path, signature: Signature) -> bytes:
    """The graph with its inputs and outputs declared as in `signature`, which may have an 8-bit
    cache, and the layers' inputs that a block drafter taps.
    """
    import onnx  # slow

    model = onnx.load_model(path, load_external_data=False)
    for name in (port.name for port in signature.outputs if port.name.startswith(LAYER_INPUT)):
        residual = layer_input(model.graph, int(name.removeprefix(LAYER_INPUT)))
        model.graph.node.append(onnx.helper.make_node("Identity", [residual], [name], name))
        model.graph.output.add(name=name)
    due = {port.name: port for port in (*signature.inputs, *signature.outputs)}
    for declared in (*model.graph.input, *model.graph.output):
        if port := due.get(declared.name):
            declared.type.CopyFrom(onnx.helper.make_tensor_type_proto(port.element, port.shape))
    return bytes(model.SerializeToString())


def layer_input(graph: Any, layer: int) -> str:
    """The name of the residual that enters a layer of any family, known by the norm that reads it.
    AddNorm, which CUDA graphs have, makes the residual itself.
    """
    weight = f".layers.{layer}.input_layernorm.weight"
    for node in graph.node:
        if any(name.endswith(weight) for name in node.input):
            return str(node.output[0] if node.op_type == "AddNorm" else node.input[0])
    raise LookupError(f"the backbone has no norm with the weight *{weight}")
