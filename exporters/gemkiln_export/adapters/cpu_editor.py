"""Adapts a CPU graph. Only our own operators sum, so a row still does not depend on its batch."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from gemkiln_export.adapters.editor import GraphEditor, operands
from gemkiln_export.adapters.fitting import Factors
from gemkiln_export.graphs.builder import Operand
from gemkiln_export.graphs.components import as_stored
from gemkiln_export.weights.packing import Format, pack, pack_gated

NO_FACTOR = np.zeros(0, np.float32)


class CpuEditor(GraphEditor):
    def _adapt(self, node: ir.Node, name: str) -> None:
        module, _, leaf = name.rpartition(".")
        if node.op_type == "Linear":
            stacked = [f"{module}.{part}_proj" for part in "qkv"] if leaf == "q_proj" else [name]
            self._linear(node, name, self._take(*filter(self._weights.__contains__, stacked)))
        elif node.op_type == "GatedMlp":
            gate_up = self._take(f"{module}.gate_proj", f"{module}.up_proj")
            self._geglu(node, "AdaptedMlp", module, gate_up)
        elif node.op_type == "Experts":
            self._geglu(node, "AdaptedExperts", module, self._take(f"{module}.gate_up_proj"))

    def _linear(self, node: ir.Node, name: str, factors: Factors) -> None:
        if not factors.rank:
            return
        x, base = operands(node)
        a, b = self._packed(name, factors, base, ())
        [reduced] = self.custom("Linear", x, a, columns=factors.rank)
        scaled = self.op("Mul", reduced, self._row_scales(factors))
        [update] = self.custom("Linear", scaled, b, columns=factors.outputs)
        self._replace(node, "Add", self._copy(node), update)

    def _geglu(self, node: ir.Node, op_type: str, module: str, gate_up: Factors) -> None:
        down = self._take(f"{module}.down_proj")
        if not (gate_up.rank or down.rank):
            return
        x, base, *_ = given = operands(node)
        assert base.shape
        stack, added = base.shape.numpy()[:1], list[Operand]()
        for leaf, factors in (("gate_up", gate_up), ("down", down)):
            scales = self._row_scales(factors)
            if "row_kinds" not in self.inputs:
                column = self.op("Concat", self.op("Shape", x, end=1), [1], axis=0)
                scales = self.op("Expand", scales, column)
            a: Operand = NO_FACTOR
            b: Operand = NO_FACTOR
            if factors.rank:
                a, b = self._packed(f"{module}.{leaf}", factors, base, stack, factors is gate_up)
            added += [a, scales, b]
        self._rewrite(node, op_type, [*given, *added])

    def _packed(
        self,
        name: str,
        factors: Factors,
        base: ir.Value,
        stack: tuple[int, ...],
        gated: bool = False,
    ) -> tuple[ir.Value, ir.Value]:
        """A and B: as they were stored, or in bf16 beside a quantised `base`."""
        form = Format.BF16 if base.dtype == ir.DataType.UINT8 else as_stored(*factors.sources)

        def pack_a(expert: int) -> NDArray[Any]:
            return pack(factors.a(expert), form)

        def pack_b(expert: int) -> NDArray[Any]:
            b, half = factors.b(expert), factors.outputs // 2
            return pack_gated(b[:half], b[half:], form) if gated else pack(b, form)

        def add(letter: str, shape: tuple[int, ...], piece: Callable[[int], Any]) -> ir.Value:
            pieces = [partial(piece, expert) for expert in range(stack[0] if stack else 1)]
            label, whole = f"{name}.lora_{letter}", (*stack, *shape)
            return self.initializer(
                self._file.add(label, form.dtype, whole, pieces, factors.sources)
            )

        halves = 2 if gated else 1
        panels, blocks, size = form.packed_shape(factors.outputs // halves, factors.rank)
        return (
            add("A", form.packed_shape(factors.rank, factors.inputs), pack_a),
            add("B", (halves * panels, blocks, size), pack_b),
        )
