"""Adapts a CUDA graph, with the stock operators that it already uses.

ONNX Runtime's operator for the experts has no place for an update before its GeGLU. So the encoder
and the decoder each get their own sum of the experts and their update, which is also how PEFT runs
them, and each row takes the output for its kind.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from gemkiln.bundle.contract import RowKind
from gemkiln.errors import ExportError
from gemkiln_export.adapters.checkpoint import Update
from gemkiln_export.adapters.editor import GraphEditor, operands
from gemkiln_export.adapters.fitting import DECODER, ENCODER, EVERY_ROW, Factors, Kinds
from gemkiln_export.weights.packing import Format
from gemkiln_export.weights.quantize import Floats
from gemkiln_export.weights.stock_packing import ExpertStack, dequantized, interleaved, padded

# Rounding a sum to 4 bits again would erase an update that is smaller than a step.
SUMMED_BITS = 8


class CudaEditor(GraphEditor):
    def _adapt(self, node: ir.Node, name: str) -> None:
        if node.op_type in ("Gemm", "MatMulNBits"):
            self._linear(node, name, self._take(name))
        elif node.op_type in ("MoE", "QMoE"):
            self._experts(node, name.rpartition(".")[0])

    def _linear(self, node: ir.Node, name: str, factors: Factors) -> None:
        if not factors.rank:
            return
        x, base, *_ = operands(node)
        dtype = (Format.FLOAT if base.dtype == ir.DataType.FLOAT else Format.BF16).dtype

        def product(x: ir.Value, letter: str, read: Callable[[], Floats], *shape: int) -> ir.Value:
            label, pieces = f"{name}.lora_{letter}", [lambda: read().astype(dtype)]
            factor = self._file.add(label, dtype, shape, pieces, factors.sources)
            return self.op("Gemm", x, self.initializer(factor), transB=1)

        reduced = product(x, "A", factors.a, factors.rank, factors.inputs)
        scaled = self.op("Mul", reduced, self._row_scales(factors, dtype))
        update = product(scaled, "B", factors.b, factors.outputs, factors.rank)
        self._replace(node, "Add", self._copy(node), update)

    def _experts(self, node: ir.Node, module: str) -> None:
        both = self._take(f"{module}.gate_up_proj", f"{module}.down_proj")
        gate_up, down = (weight.updates for weight in both.weights)

        def side(kinds: Kinds) -> ir.Value:
            if kinds not in gate_up | down:
                return self._copy(node)
            label = f"{module}.{'decoder' if kinds == DECODER else 'encoder'}"
            return self._summed(node, label, gate_up.get(kinds), down.get(kinds))

        if EVERY_ROW in gate_up | down:
            self._replace(node, "Identity", side(EVERY_ROW))
        elif gate_up or down:
            row_kinds = self.op("Unsqueeze", self.inputs["row_kinds"], [1])
            is_canvas = self.op("Equal", row_kinds, np.int32(RowKind.CANVAS))
            self._replace(node, "Where", is_canvas, side(DECODER), side(ENCODER))

    def _summed(
        self, node: ir.Node, name: str, gate_up: Update | None, down: Update | None
    ) -> ir.Value:
        x, logits, *stored = operands(node)
        first, second = stored[: len(stored) // 2], stored[len(stored) // 2 :]
        attributes: dict[str, Any] = {key: given.value for key, given in node.attributes.items()}
        bits = attributes.get("expert_weight_bits", 16)
        if bits < SUMMED_BITS:
            attributes["expert_weight_bits"] = SUMMED_BITS

        def expand(expert: int) -> Floats:
            assert gate_up
            gate, up = np.split(_product(gate_up, expert), 2)
            return interleaved(padded(gate), padded(up))

        scales = down and self._expert_scales(str(second[0].name))

        def contract_(expert: int) -> Floats:
            assert down and scales
            return padded(_product(down, expert) * _read(self._folder, scales, expert))

        first = self._stack(f"{name}.gate_up", first, bits, expand if gate_up else None)
        second = self._stack(f"{name}.down", second, bits, contract_ if down else None)
        [y] = self.node(
            node.op_type, [x, logits, *first, None, *second], 1, node.domain, attributes
        )
        return y

    def _stack(
        self, name: str, base: list[ir.Value], bits: int, update: Callable[[int], Floats] | None
    ) -> list[ir.Value]:
        """`base` is the bundle's own stack: its weights, or its codes and scales."""
        if not update and bits >= SUMMED_BITS:
            return base

        def matrix(expert: int) -> Floats:
            parts = [_read(self._folder, value, expert) for value in base]
            weights = dequantized(*parts) if bits < 16 else parts[0].astype(np.float32)
            return weights + update(expert) if update else weights

        assert base[0].shape
        count, outputs, size = base[0].shape.numpy()
        stack = ExpertStack((count, outputs, size * max(1, 8 // bits)), matrix)
        return [*map(self.initializer, stack.add_to(self._file, name, max(bits, SUMMED_BITS), []))]

    def _expert_scales(self, down: str) -> ir.Value:
        """The export multiplied each expert's down projection by one of these."""
        name = f"{down.partition('.experts.')[0]}.router.per_expert_scale"
        if name not in self.graph.initializers:
            raise ExportError(
                "This adapter changes the experts' down_proj, which on CUDA needs the experts' "
                "scales, and this bundle is from an older gemkiln that left them out. Export or "
                "pull its checkpoint again with --adapter, or use a bundle for the CPU."
            )
        return self.graph.initializers[name]


def _product(update: Update, expert: int) -> Floats:
    a, b = update.factors(expert)
    return np.asarray(np.float32(update.scale) * b @ a, np.float32)


def _read(folder: Path, stack: ir.Value, expert: int) -> NDArray[Any]:
    tensor = stack.const_value
    assert isinstance(tensor, ir.ExternalTensor)
    count, *shape = tensor.shape.numpy()
    size = tensor.nbytes // count
    start = (tensor.offset or 0) + expert * size
    content = np.fromfile(folder / tensor.location, np.uint8, size, offset=start)
    return content.view(tensor.dtype.numpy()).reshape(shape)
