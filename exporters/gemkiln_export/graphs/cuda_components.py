"""The parts lowered for CUDA: ONNX Runtime's own products in bf16, and our kernels between them.

Every node needs a CUDA kernel that works without cuDNN. None computes on a shape, which would put
it on the CPU, and none splits or joins unequal parts, which a CUDA graph cannot replay.
"""

from collections.abc import Sequence
from functools import cache, cached_property

import numpy as np
import onnx_ir as ir

from gemkiln.bundle import contract
from gemkiln.bundle.model import Attention, Rotary
from gemkiln_export.checkpoint.inventory import Tensor
from gemkiln_export.graphs import cuda_attention_bodies as bodies
from gemkiln_export.graphs import cuda_row_bodies, cuda_sample_bodies
from gemkiln_export.graphs.builder import Operand
from gemkiln_export.graphs.components import Components, ExpertWeights, frequencies
from gemkiln_export.graphs.cuda_fusion import fuse_norms
from gemkiln_export.graphs.cuda_products import has_fused_kernel, quantised_product
from gemkiln_export.weights.packing import Format
from gemkiln_export.weights.quantize import Floats, importance_after
from gemkiln_export.weights.stock_packing import ExpertStack, interleaved, padded, tiled

# A router logit whose expert gets no weight.
PASSED_OVER = -1e4


class CudaComponents(Components):
    activations = Format.BF16

    def finish(self, outputs: Sequence[ir.Value]) -> bytes:
        self.b.declare_outputs(outputs)
        fuse_norms(self.b, self._width, self._epsilon)
        return self.b.serialised()

    def linear(self, x: ir.Value, tensor: Tensor, *, exact: bool = False) -> ir.Value:
        return self._product(x, tensor, None if exact else self._dense)

    def plain_heads(
        self,
        x: ir.Value,
        projections: Sequence[Tensor],
        norms: Sequence[Tensor],
        coordinates: ir.Value,
        shape: Attention,
    ) -> Sequence[ir.Value]:
        b, size = self.b, shape.head_size
        values = b.op("Reshape", self.linear(x, projections[2]), [0, -1, size])
        if norms:
            return [*self._heads(x, projections[:2], norms, coordinates, shape)[:2], values]

        def turned(projection: Tensor) -> ir.Value:
            heads = b.op("Reshape", self.linear(x, projection), [0, -1, 1, size])
            heads = b.op("RotaryEmbedding", heads, *self._angles(coordinates, shape.rotary))
            return b.op("Reshape", heads, [0, 0, size])

        scale = np.array(size**-0.5, self.activations.dtype)
        return [b.op("Mul", turned(projections[0]), scale), turned(projections[1]), values]

    def sigmoid_gate(self, x: ir.Value, gates: ir.Value) -> ir.Value:
        return self.b.op("Mul", x, self.b.op("Sigmoid", gates))

    def mean(self, x: ir.Value, count: int) -> ir.Value:
        shares = np.full((1, 1, count), 1 / count, np.float32)
        return self.b.op("Squeeze", self.b.op("MatMul", shares, x), [1])

    def draw(self, logits: ir.Value, vocabulary: int) -> ir.Value:
        return cuda_sample_bodies.draw(self.b, logits, vocabulary)

    def _embedding(self, table: ir.ExternalTensor) -> ir.Value:
        return self.b.inputs["table"]

    def _scaled_norm(self, x: ir.Value, weight: Operand) -> ir.Value:
        return self.b.op("RMSNormalization", x, weight, axis=-1, epsilon=self._epsilon)

    def _wide_linear(self, x: ir.Value, tensor: Tensor) -> ir.Value:
        return self.b.op("Gemm", x, self.table(tensor, Format.FLOAT), transB=1)

    def _gated_mlp(
        self, x: ir.Value, name: str, gate: Tensor, up: Tensor, down: Tensor, bulk: bool, silu: bool
    ) -> ir.Value:
        form = Format.INT4 if bulk and self._precision == "q4" else self._dense
        gates, ups = (self._product(x, tensor, form) for tensor in (gate, up))
        if silu:
            opened = self.b.op("Mul", self.sigmoid_gate(gates, gates), ups)
        else:
            [opened] = self.b.call(cuda_row_bodies.gated_gelu_body, (), gates, ups)
        return self._product(opened, down, form)

    def _product(self, x: ir.Value, tensor: Tensor, form: Format | None) -> ir.Value:
        """The vision tower stays in bf16, since arithmetic bounds its time, and not its weights."""
        is_exact = form is None or self._precision == "full" or "pixels" in self.b.inputs
        if is_exact or not has_fused_kernel(tensor.shape):
            return self.b.op("Gemm", x, self.table(tensor), transB=1)
        return quantised_product(self.b, x, tensor, self._file, 4 if form is Format.INT4 else 8)

    def _experts(
        self, x: ir.Value, logits: ir.Value, weights: ExpertWeights, chosen: int
    ) -> Sequence[ir.Value]:
        b, gate_up, down = self.b, weights.gate_up, weights.down
        count, width, inner = down.shape
        importance = cache(lambda: padded(importance_after(weights.norm.read())))
        scales = cache(weights.scales.read)

        def expand(expert: int) -> Floats:
            [both] = gate_up.read(slice(expert, expert + 1))
            return interleaved(padded(both[:inner]), padded(both[inner:]))

        def contract_(expert: int) -> Floats:  # the operator has no scale for each expert
            return padded(down.read(slice(expert, expert + 1))[0] * scales()[expert])

        def expand_steps(expert: int) -> Floats | None:
            steps = gate_up.steps(slice(expert, expert + 1))
            return None if steps is None else interleaved(steps[0, :inner], steps[0, inner:])

        def contract_steps(expert: int) -> Floats | None:
            steps = down.steps(slice(expert, expert + 1))
            return None if steps is None else steps[0] * scales()[expert]

        wide, tall, bits = tiled(width), tiled(inner), contract.EXPERT_BITS[self._precision]
        expanding = ExpertStack((count, 2 * tall, wide), expand, expand_steps, importance)
        contracting = ExpertStack((count, wide, tall), contract_, contract_steps)
        first, second = (
            list(map(b.initializer, stack.add_to(self._file, sources[0].name, bits, sources)))
            for stack, sources in (
                (expanding, [gate_up, weights.norm]),
                (contracting, [down, weights.scales]),
            )
        )
        # No node reads these. They let an adapter's update to `down` be scaled as `down` was.
        self.table(weights.scales, Format.FLOAT)
        if wide > width:
            x = self.narrowed(b.op("Pad", self.widened(x), [0, 0, 0, wide - width]))
        logits, routes = b.call(
            cuda_row_bodies.route_body, (chosen,), logits, chosen=chosen, passed_over=PASSED_OVER
        )
        [y] = b.node(
            "MoE" if self._precision == "full" else "QMoE",
            [x, logits, *first, None, *second],  # there is no bias
            1,
            contract.STOCK_DOMAIN,
            contract.expert_attributes(chosen, self._precision),
        )
        return b.op("Slice", y, [0], [width], [1]) if wide > width else y, routes

    def _heads(
        self,
        x: ir.Value,
        projections: Sequence[Tensor],
        norms: Sequence[Tensor],
        coordinates: ir.Value,
        shape: Attention,
    ) -> Sequence[ir.Value]:
        projected, weights = [self.linear(x, p) for p in projections], list(map(self.table, norms))
        # Where there are fewer projections, the last one stands in for the others.
        queries, keys, values = (projected[min(n, len(projected) - 1)] for n in range(3))
        return self.b.call(
            cuda_row_bodies.norm_heads_body,
            (shape.head_size, shape.rotary.span),
            *(queries, keys, values, weights[0], weights[-1]),
            *self._angles(coordinates, shape.rotary),
            epsilon=self._epsilon,
        )

    def _angles(self, coordinates: ir.Value, rotary: Rotary) -> list[ir.Value]:
        b = self.b
        if rotary not in self._turns:
            # Pairs that do not turn get a frequency of zero, since a partial turn pairs otherwise.
            speeds = np.pad(frequencies(rotary), (0, rotary.span // 2 - rotary.pairs))
            angles = b.op("Mul", b.op("Unsqueeze", b.cast(coordinates, np.float32), [2]), speeds)
            self._turns[rotary] = [self.narrowed(b.op(wave, angles)) for wave in ("Cos", "Sin")]
        return self._turns[rotary]

    @cached_property
    def _turns(self) -> dict[Rotary, list[ir.Value]]:
        """Cosines and sines, which layers share: a graph has one set of coordinates."""
        return {}

    def _masked_attention(self, shape: Attention, *inputs: Operand) -> Sequence[ir.Value]:
        has_cache = "writes" in self.b.inputs
        body = bodies.masked_attention_body if has_cache else bodies.uncached_attention_body
        return self.b.call(body, (shape.heads, shape.kv_heads, shape.head_size), *inputs)

    def _shared_attention(self, shape: Attention, *inputs: Operand) -> ir.Value:
        sizes = (shape.heads, shape.kv_heads, shape.head_size)
        return self.b.call(bodies.shared_attention_body, sizes, *inputs)[0]
