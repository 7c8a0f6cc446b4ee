"""The parts that the models are made of, lowered for the CPU: their nodes and packed weights."""

from collections.abc import Sequence
from functools import cache, partial
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from gemkiln.bundle.manifest import Precision
from gemkiln.bundle.model import Attention, Rotary, TextModel
from gemkiln_export.checkpoint.inventory import Inventory, Tensor
from gemkiln_export.graphs.builder import ModelBuilder, Operand
from gemkiln_export.weights.file import Piece, WeightFile
from gemkiln_export.weights.packing import PANEL, Format, pack, pack_gated
from gemkiln_export.weights.quantize import Floats, importance_after

# Some pieces, and the tensors that they read.
Recipe = tuple[Sequence[Piece], Sequence[Tensor]]


def as_stored(*tensors: Tensor) -> Format:
    return Format.BF16 if all(tensor.is_bf16 for tensor in tensors) else Format.FLOAT


def add_table(file: WeightFile, tensor: Tensor, form: Format) -> ir.ExternalTensor:
    """A tensor in its own layout, to be looked up by row."""

    def piece(rows: slice) -> NDArray[Any]:
        return tensor.read(rows).astype(form.dtype, copy=False)

    pieces = [partial(piece, rows) for rows in tensor.slices()]
    return file.add(tensor.name, form.dtype, tensor.shape, pieces, [tensor])


def frequencies(rotary: Rotary) -> Floats:
    """Rounded to fp32 wherever the reference rounds, since far positions magnify one bit."""
    exponents = np.arange(0, 2 * rotary.pairs, 2, dtype=np.float32) / np.float32(rotary.span)
    periods = (rotary.theta ** exponents.astype(np.float64)).astype(np.float32)
    return np.float32(1) / periods / np.float32(rotary.factor)


class Components:
    def __init__(
        self,
        builder: ModelBuilder,
        inventory: Inventory,
        file: WeightFile,
        precision: Precision,
        width: int,
        epsilon: float,
        dense: Format = Format.INT8,
    ) -> None:
        """`dense` is for attention and dense MLPs, unless the precision is `full`."""
        self.b = builder
        self.names = inventory.names
        self._dense = dense
        self.take = inventory.take
        self._file = file
        self._precision = precision
        self._width = width
        self._epsilon = epsilon

    def table(self, tensor: Tensor, form: Format = Format.FLOAT) -> ir.Value:
        return self.b.initializer(add_table(self._file, tensor, form))

    def computed(
        self, name: str, size: int, compute: Piece, *sources: Tensor, dtype: type = np.float32
    ) -> ir.Value:
        return self.b.initializer(self._file.add(name, np.dtype(dtype), [size], [compute], sources))

    def norm(self, x: ir.Value, name: str | None = None) -> ir.Value:
        """RMSNorm with the weight of the module `name`, or with none."""
        if name is None:
            return self.scaled_norm(x, np.ones(self._width, np.float32))
        return self.scaled_norm(x, self.table(self.take(f"{name}.weight", self._width)))

    def scaled_norm(self, x: ir.Value, weight: Operand) -> ir.Value:
        return self.b.custom("RmsNorm", x, weight, epsilon=self._epsilon)[0]

    def linear(self, x: ir.Value, *tensors: Tensor, exact: bool = False) -> ir.Value:
        """One product with the tensors stacked. An `exact` one is never quantised."""
        form = as_stored(*tensors) if exact else self._dense_format(*tensors)
        outputs, inputs = sum(tensor.shape[0] for tensor in tensors), tensors[0].shape[1]

        def piece() -> NDArray[Any]:
            return pack(np.concatenate([tensor.read() for tensor in tensors]), form)

        def part(tensor: Tensor, rows: slice) -> NDArray[Any]:
            return pack(tensor.read(rows), form)

        pieces: list[Piece] = [piece]
        if all(tensor.shape[0] % PANEL == 0 for tensor in tensors[:-1]):
            pieces = [partial(part, t, rows) for t in tensors for rows in t.slices(PANEL)]
        shape = form.packed_shape(outputs, inputs)
        weights = self._packed(tensors[0].name, form, shape, pieces, tensors)
        return self.b.custom("Linear", x, weights, columns=outputs)[0]

    def gated_mlp(self, x: ir.Value, name: str, inner: int, suffix: str = "weight") -> ir.Value:
        gate = self.take(f"{name}.gate_proj.{suffix}", inner, self._width)
        up = self.take(f"{name}.up_proj.{suffix}", inner, self._width)
        down = self.take(f"{name}.down_proj.{suffix}", self._width, inner)
        form = self._dense_format(gate, up, down)
        expand = [lambda: pack_gated(gate.read(), up.read(), form)]
        contract = [lambda: pack(down.read(), form)]
        weights = self._geglu(name, form, inner, (expand, [gate, up]), (contract, [down]))
        return self.b.custom("GatedMlp", x, *weights)[0]

    def experts(self, residual: ir.Value, layer: str, text: TextModel) -> Sequence[ir.Value]:
        """Returns the output, and the experts that each row chose."""
        count, inner, width = text.experts, text.expert_width, self._width
        gate_up = self.take(f"{layer}.experts.gate_up_proj", count, 2 * inner, width)
        down = self.take(f"{layer}.experts.down_proj", count, width, inner)
        norm = self.take(f"{layer}.pre_feedforward_layernorm_2.weight", width)
        form = Format.INT4 if self._precision == "q4" else self._dense_format(gate_up, down)

        importance = cache(lambda: importance_after(norm.read()))

        def expand(expert: slice) -> NDArray[Any]:
            [both] = gate_up.read(expert)
            return pack_gated(both[:inner], both[inner:], form, importance())

        def contract(expert: slice) -> NDArray[Any]:
            return pack(down.read(expert)[0], form)

        each = [slice(expert, expert + 1) for expert in range(count)]
        expanding = [partial(expand, expert) for expert in each], [gate_up, norm]
        contracting = [partial(contract, expert) for expert in each], [down]
        return self.b.custom(
            "Experts",
            self.scaled_norm(residual, self.table(norm)),
            *self._geglu(f"{layer}.experts", form, inner, expanding, contracting),
            self._router_logits(residual, f"{layer}.router", count),
            self.table(self.take(f"{layer}.router.per_expert_scale", count)),
            outputs=2,
            top_k=text.experts_per_token,
        )

    def attention(
        self,
        x: ir.Value,
        name: str,
        shape: Attention,
        coordinates: ir.Value,
        context: Sequence[Operand],
        suffix: str = "weight",
    ) -> tuple[ir.Value, Sequence[ir.Value]]:
        """Returns the output and the updated caches. `context` is the caches and the row data."""
        size, inner = shape.head_size, shape.heads * shape.head_size
        projections = [self.take(f"{name}.q_proj.{suffix}", inner, self._width)] + [
            self.take(f"{name}.{part}_proj.{suffix}", shape.kv_heads * size, self._width)
            for part in ("kv" if shape.has_values else "k")
        ]
        heads = self.b.custom(
            "SplitHeads",
            self.linear(x, *projections),
            *(self.table(self.take(f"{name}.{part}_norm.weight", size)) for part in "qk"),
            coordinates,
            frequencies(shape.rotary),
            outputs=3,
            heads=shape.heads,
            kv_heads=shape.kv_heads,
            epsilon=self._epsilon,
        )
        mixed, *caches = self.b.custom("MaskedAttention", *heads, *context, outputs=3)
        return self.linear(mixed, self.take(f"{name}.o_proj.{suffix}", self._width, inner)), caches

    def shared_attention(
        self,
        x: ir.Value,
        name: str,
        shape: Attention,
        coordinates: ir.Value,
        context: Sequence[Operand],
    ) -> ir.Value:
        """With queries alone. `context` is another model's caches, and what each row sees there."""
        inner = shape.heads * shape.head_size
        norm = self.table(self.take(f"{name}.q_norm.weight", shape.head_size))
        queries, *_ = self.b.custom(
            "SplitHeads",
            self.linear(x, self.take(f"{name}.q_proj.weight", inner, self._width)),
            *(norm, norm, coordinates, frequencies(shape.rotary)),
            outputs=3,
            heads=shape.heads,
            kv_heads=0,
            epsilon=self._epsilon,
        )
        [mixed] = self.b.custom("SharedAttention", queries, *context)
        return self.linear(mixed, self.take(f"{name}.o_proj.weight", self._width, inner))

    def _router_logits(self, residual: ir.Value, name: str, experts: int) -> ir.Value:
        scale = self.take(f"{name}.scale", self._width)
        root = np.float32(self._width**-0.5)
        weight = self.computed(scale.name, self._width, lambda: scale.read() * root, scale)
        projection = self.take(f"{name}.proj.weight", experts, self._width)
        return self.linear(self.scaled_norm(residual, weight), projection, exact=True)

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
