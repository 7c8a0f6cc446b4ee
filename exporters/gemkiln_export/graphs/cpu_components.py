"""The parts lowered for the CPU: our own operators in fp32, on weights packed for them."""

from collections.abc import Sequence
from functools import cache, partial
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from gemkiln.bundle import contract
from gemkiln.bundle.model import Attention
from gemkiln_export.checkpoint.inventory import Tensor, joined_steps
from gemkiln_export.graphs.attention_body import attention_body
from gemkiln_export.graphs.builder import Operand
from gemkiln_export.graphs.components import Components, ExpertWeights, as_stored, frequencies
from gemkiln_export.weights.file import Piece
from gemkiln_export.weights.packing import PANEL, Format, pack, pack_gated
from gemkiln_export.weights.quantize import Floats, importance_after

# Some pieces, and the tensors that they read.
Recipe = tuple[Sequence[Piece], Sequence[Tensor]]


class CpuComponents(Components):
    activations = Format.FLOAT

    def linear(self, x: ir.Value, tensor: Tensor, *, exact: bool = False) -> ir.Value:
        return self._stacked_linear(x, tensor, exact=exact)

    def if_read(self, rows: ir.Value) -> ir.Value:
        b = self.b
        is_read = b.op("Less", b.inputs["writes"], np.int32(contract.WRITES_ONLY))
        return b.op("Mul", rows, b.op("CastLike", b.op("Unsqueeze", is_read, [1]), rows))

    def plain_heads(
        self,
        x: ir.Value,
        projections: Sequence[Tensor],
        norms: Sequence[Tensor],
        coordinates: ir.Value,
        shape: Attention,
    ) -> Sequence[ir.Value]:
        ones = np.ones(shape.head_size, np.float32)
        scales: list[Operand] = [ones * np.float32(shape.head_size**-0.5), ones]
        return self.b.custom(
            "TurnHeads",
            self._stacked_linear(x, *projections),
            *(map(self.table, norms) if norms else scales),
            *(coordinates, frequencies(shape.rotary)),
            outputs=3,
            heads=shape.heads,
            kv_heads=shape.kv_heads,
            epsilon=self._epsilon,
            normed=int(bool(norms)),
        )

    def sigmoid_gate(self, x: ir.Value, gates: ir.Value) -> ir.Value:
        return self.b.custom("SigmoidGate", x, gates)[0]

    def mean(self, x: ir.Value, count: int) -> ir.Value:
        return self.b.op("ReduceMean", x, [1], keepdims=0)

    def draw(self, logits: ir.Value, vocabulary: int) -> ir.Value:
        settings = (self.b.inputs[port.name] for port in contract.draw_ports(vocabulary))
        return self.b.custom("Draw", logits, *settings)[0]

    def _embedding(self, table: ir.ExternalTensor) -> ir.Value:
        return self.b.initializer(table)

    def _scaled_norm(self, x: ir.Value, weight: Operand) -> ir.Value:
        return self.b.custom("RmsNorm", x, weight, epsilon=self._epsilon)[0]

    def _wide_linear(self, x: ir.Value, tensor: Tensor) -> ir.Value:
        return self.linear(x, tensor, exact=True)

    def _stacked_linear(self, x: ir.Value, *tensors: Tensor, exact: bool = False) -> ir.Value:
        """One product with the tensors stacked."""
        form = as_stored(*tensors) if exact else self._dense_format(*tensors)
        outputs, inputs = sum(tensor.shape[0] for tensor in tensors), tensors[0].shape[1]

        def piece() -> NDArray[Any]:
            return pack(
                np.concatenate([tensor.read() for tensor in tensors]),
                form,
                steps=joined_steps(*tensors),
            )

        def part(tensor: Tensor, rows: slice) -> NDArray[Any]:
            return pack(tensor.read(rows), form, steps=tensor.steps(rows))

        pieces: list[Piece] = [piece]
        if all(tensor.shape[0] % PANEL == 0 for tensor in tensors[:-1]):
            pieces = [partial(part, t, rows) for t in tensors for rows in t.slices(PANEL)]
        shape = form.packed_shape(outputs, inputs)
        weights = self._packed(tensors[0].name, form, shape, pieces, tensors)
        return self.b.custom("Linear", x, weights, columns=outputs)[0]

    def _gated_mlp(
        self, x: ir.Value, name: str, gate: Tensor, up: Tensor, down: Tensor, bulk: bool, silu: bool
    ) -> ir.Value:
        form = (self._bulk_format if bulk else self._dense_format)(gate, up, down)
        expand = [lambda: pack_gated(gate.read(), up.read(), form, steps=joined_steps(gate, up))]
        contract = [lambda: pack(down.read(), form, steps=down.steps())]
        weights = self._geglu(name, form, gate.shape[0], (expand, [gate, up]), (contract, [down]))
        return self.b.custom("SwigluMlp" if silu else "GatedMlp", x, *weights)[0]

    def _experts(
        self, x: ir.Value, logits: ir.Value, weights: ExpertWeights, chosen: int
    ) -> Sequence[ir.Value]:
        gate_up, down, norm = weights.gate_up, weights.down, weights.norm
        count, _, inner = down.shape
        form = self._bulk_format(gate_up, down)

        importance = cache(lambda: importance_after(norm.read()))

        def steps_of(stack: Tensor, expert: slice) -> Floats | None:
            return None if (steps := stack.steps(expert)) is None else steps[0]

        def expand(expert: slice) -> NDArray[Any]:
            [both] = gate_up.read(expert)
            return pack_gated(
                both[:inner], both[inner:], form, importance(), steps_of(gate_up, expert)
            )

        def contract(expert: slice) -> NDArray[Any]:
            return pack(down.read(expert)[0], form, steps=steps_of(down, expert))

        each = [slice(expert, expert + 1) for expert in range(count)]
        expanding = [partial(expand, expert) for expert in each], [gate_up, norm]
        contracting = [partial(contract, expert) for expert in each], [down]
        packed = self._geglu(weights.name, form, inner, expanding, contracting)
        scales = self.table(weights.scales)
        return self.b.custom("Experts", x, *packed, logits, scales, outputs=2, top_k=chosen)

    def _heads(
        self,
        x: ir.Value,
        projections: Sequence[Tensor],
        norms: Sequence[Tensor],
        coordinates: ir.Value,
        shape: Attention,
    ) -> Sequence[ir.Value]:
        projected, weights = self._stacked_linear(x, *projections), list(map(self.table, norms))
        return self.b.custom(
            "SplitHeads",
            *(projected, weights[0], weights[-1], coordinates, frequencies(shape.rotary)),
            outputs=3,
            heads=shape.heads,
            kv_heads=shape.kv_heads if len(projections) > 1 else 0,
            epsilon=self._epsilon,
        )

    def _masked_attention(self, shape: Attention, *inputs: Operand) -> Sequence[ir.Value]:
        return self.b.call(attention_body, (), *inputs)

    def _shared_attention(self, shape: Attention, *inputs: Operand) -> ir.Value:
        return self.b.custom("SharedAttention", *inputs)[0]

    def _geglu(
        self,
        name: str,
        form: Format,
        inner: int,
        expand: Recipe,
        contract: Recipe,
    ) -> tuple[ir.Value, ir.Value]:
        """Packed gate-and-up and down matrices, from one piece of each per expert."""
        panels, blocks, size = form.packed_shape(inner, self._width)
        experts = len(expand[0])
        down_shape = (experts, *form.packed_shape(self._width, inner))
        return (
            self._packed(f"{name}.gate_up", form, (experts, 2 * panels, blocks, size), *expand),
            self._packed(f"{name}.down", form, down_shape, *contract),
        )

    def _bulk_format(self, *tensors: Tensor) -> Format:
        in_4_bits = self._precision in ("q4", "q4-small")
        return Format.INT4 if in_4_bits else self._dense_format(*tensors)

    def _dense_format(self, *tensors: Tensor) -> Format:
        return as_stored(*tensors) if self._precision == "full" else self._dense

    def _packed(
        self,
        name: str,
        form: Format,
        shape: Sequence[int],
        pieces: Sequence[Piece],
        sources: Sequence[Tensor],
    ) -> ir.Value:
        return self.b.initializer(
            self._file.add(f"{name}.packed", form.dtype, shape, pieces, sources)
        )
