"""A thin way to write ONNX nodes as expressions."""

from collections.abc import Callable, Hashable, Sequence
from itertools import count
from typing import Any

import numpy as np
import onnx_ir as ir

from gemkiln.bundle.contract import DOMAIN, IR_VERSION, OPSETS, Port, Signature

# Plain integers and lists of them become int64 constants, and plain floats fp32 ones.
Operand = ir.Value | np.ndarray | np.generic | int | float | list[int]


class Builder:
    def __init__(self, name: str, inputs: Sequence[ir.Value]) -> None:
        self.graph = ir.Graph(inputs, [], nodes=[], opset_imports=dict(OPSETS), name=name)
        self.inputs = {str(value.name): value for value in inputs}
        self._numbers = count()

    def op(self, op_type: str, *inputs: Operand, **attributes: Any) -> ir.Value:
        return self.node(op_type, inputs, 1, "", attributes)[0]

    def cast(self, x: Operand, dtype: Any) -> ir.Value:
        return self.op("Cast", x, to=ir.DataType.from_numpy(np.dtype(dtype)))

    def custom(
        self, op_type: str, *inputs: Operand, outputs: int = 1, **attributes: Any
    ) -> Sequence[ir.Value]:
        return self.node(op_type, inputs, outputs, DOMAIN, attributes)

    def node(
        self,
        op_type: str,
        inputs: Sequence[Operand | None],
        outputs: int,
        domain: str,
        attributes: dict[str, Any],
    ) -> Sequence[ir.Value]:
        name = f"{op_type}_{next(self._numbers)}"
        values = [None if operand is None else self._value(operand) for operand in inputs]
        node = ir.node(op_type, values, attributes, domain=domain, num_outputs=outputs, name=name)
        for index, output in enumerate(node.outputs):
            output.name = f"{name}.{index}"
        self.graph.append(node)
        self.graph.opset_imports.setdefault(domain, 1)
        return node.outputs

    def initializer(self, tensor: ir.ExternalTensor) -> ir.Value:
        kind = ir.TensorType(tensor.dtype)
        value = ir.Value(name=tensor.name, shape=tensor.shape, type=kind, const_value=tensor)
        self.graph.register_initializer(value)
        return value

    def _value(self, operand: Operand) -> ir.Value:
        if isinstance(operand, ir.Value):
            return operand
        array = np.asarray(operand, np.float32 if type(operand) is float else None)
        return self.op("Constant", value=ir.tensor(array))


class ModelBuilder(Builder):
    """A whole graph, whose inputs and outputs come from the contract."""

    def __init__(self, name: str, signature: Signature) -> None:
        super().__init__(name, [_declare(ir.Value(), port) for port in signature.inputs])
        self._outputs = signature.outputs
        self._bodies: dict[Hashable, ir.Function] = {}

    def call(
        self,
        make_body: Callable[..., ir.Function],
        sizes: tuple[Hashable, ...],
        *inputs: Operand,
        **attributes: Any,
    ) -> Sequence[ir.Value]:
        """One of our operators, whose standard-ONNX body `make_body(*sizes)` joins the model."""
        if (key := (make_body, sizes)) not in self._bodies:
            self._bodies[key] = make_body(*sizes)
        body = self._bodies[key]
        outputs = self.custom(body.name, *inputs, outputs=len(body.outputs), **attributes)
        self.graph[-1].overload = body.overload
        return outputs

    def finish(self, outputs: Sequence[ir.Value]) -> bytes:
        self.declare_outputs(outputs)
        return self.serialised()

    def declare_outputs(self, outputs: Sequence[ir.Value]) -> None:
        self.graph.outputs.extend(
            _declare(value, port) for value, port in zip(outputs, self._outputs, strict=True)
        )

    def serialised(self) -> bytes:
        functions = list(self._bodies.values())
        model = ir.Model(
            self.graph, ir_version=IR_VERSION, producer_name="gemkiln", functions=functions
        )
        return bytes(ir.to_proto(model).SerializeToString())


class FunctionBuilder(Builder):
    """The standard-ONNX body of one of our operators."""

    def __init__(self, name: str, inputs: Sequence[str]) -> None:
        super().__init__(name, [ir.Value(name=name) for name in inputs])

    def finish(
        self, outputs: Sequence[ir.Value], attributes: Sequence[ir.Attr] = (), overload: str = ""
    ) -> ir.Function:
        """`overload` tells apart the bodies that one model has for several shapes."""
        self.graph.outputs.extend(outputs)
        name = str(self.graph.name)
        return ir.Function(DOMAIN, name, overload, graph=self.graph, attributes=attributes)


def _declare(value: ir.Value, port: Port) -> ir.Value:
    value.name = port.name
    value.type = ir.TensorType(ir.DataType(port.element))
    value.shape = ir.Shape(port.shape)
    return value
