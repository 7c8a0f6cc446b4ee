"""The parts that the models are made of. Each target lowers them to its own nodes and weights."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from gemkiln.bundle.manifest import Precision
from gemkiln.bundle.model import Attention, Rotary, TextModel
from gemkiln_export.checkpoint.inventory import Inventory, Tensor
from gemkiln_export.graphs.builder import ModelBuilder, Operand
from gemkiln_export.weights.file import Piece, WeightFile
from gemkiln_export.weights.packing import Format
from gemkiln_export.weights.quantize import Floats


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


@dataclass(frozen=True)
class ExpertWeights:
    """`norm` is the weight of the norm before them, and `scales` multiplies each one's output."""

    name: str
    gate_up: Tensor
    down: Tensor
    norm: Tensor
    scales: Tensor


class Components(ABC):
    """Values are of the target's `activations`, unless they are said to be fp32."""

    activations: Format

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
        """`dense` is for attention and dense MLPs, where the target and precision quantise them."""
        self.b = builder
        self.names = inventory.names
        self._dense = dense
        self.take = inventory.take
        self._file = file
        self._precision = precision
        self._width = width
        self._epsilon = epsilon

    def finish(self, outputs: Sequence[ir.Value]) -> bytes:
        """The whole graph. A target may fuse nodes here."""
        return self.b.finish(outputs)

    def table(self, tensor: Tensor, form: Format | None = None) -> ir.Value:
        return self.b.initializer(add_table(self._file, tensor, form or self.activations))

    def computed(
        self, name: str, size: int, compute: Piece, *sources: Tensor, dtype: Any = np.float32
    ) -> ir.Value:
        pieces = [lambda: compute().astype(dtype)]
        return self.b.initializer(self._file.add(name, np.dtype(dtype), [size], pieces, sources))

    def widened(self, x: ir.Value) -> ir.Value:
        """In fp32."""
        return x if self.activations is Format.FLOAT else self.b.cast(x, np.float32)

    def narrowed(self, x: ir.Value) -> ir.Value:
        """From fp32."""
        return x if self.activations is Format.FLOAT else self.b.cast(x, self.activations.dtype)

    def if_read(self, rows: ir.Value) -> ir.Value:
        """For the last layer. A target that skips rows of zeros gets them where `writes` says
        that nobody reads the row's final state.
        """
        return rows

    def embedded(self, table: ir.ExternalTensor, ids: ir.Value, *, scaled: bool = True) -> ir.Value:
        rows = self.b.cast(self.b.op("Gather", self._embedding(table), ids), np.float32)
        return self.narrowed(
            self.b.op("Mul", rows, table.shape.numpy()[1] ** 0.5) if scaled else rows
        )

    def norm(self, x: ir.Value, name: str | None = None) -> ir.Value:
        """RMSNorm with the weight of the module `name`, or with none."""
        if name is None:
            return self.unweighted_norm(x, self._width)
        return self._scaled_norm(x, self.table(self.take(f"{name}.weight", self._width)))

    def norm_by(self, x: ir.Value, weight: Tensor) -> ir.Value:
        return self._scaled_norm(x, self.table(weight))

    def gated_mlp(
        self,
        x: ir.Value,
        name: str,
        inner: int,
        suffix: str = "weight",
        *,
        bulk: bool = False,
        silu: bool = False,
    ) -> ir.Value:
        """A `bulk` MLP holds most of a model that has no experts, and gets their precision."""
        gate = self.take(f"{name}.gate_proj.{suffix}", inner, self._width)
        up = self.take(f"{name}.up_proj.{suffix}", inner, self._width)
        down = self.take(f"{name}.down_proj.{suffix}", self._width, inner)
        return self._gated_mlp(x, name, gate, up, down, bulk, silu)

    def experts(self, residual: ir.Value, layer: str, text: TextModel) -> Sequence[ir.Value]:
        """Returns the output, and the experts that each row chose."""
        count, inner, width = text.experts, text.expert_width, self._width
        weights = ExpertWeights(
            f"{layer}.experts",
            gate_up=self.take(f"{layer}.experts.gate_up_proj", count, 2 * inner, width),
            down=self.take(f"{layer}.experts.down_proj", count, width, inner),
            norm=self.take(f"{layer}.pre_feedforward_layernorm_2.weight", width),
            scales=self.take(f"{layer}.router.per_expert_scale", count),
        )
        logits = self._router_logits(residual, f"{layer}.router", count)
        normed = self._scaled_norm(residual, self.table(weights.norm))
        return self._experts(normed, logits, weights, text.experts_per_token)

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
        norms = [self.take(f"{name}.{part}_norm.weight", size) for part in "qk"]
        heads = self._heads(x, projections, norms, coordinates, shape)
        mixed, *caches = self._masked_attention(shape, *heads, *context)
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
        norm = self.take(f"{name}.q_norm.weight", shape.head_size)
        projection = self.take(f"{name}.q_proj.weight", inner, self._width)
        queries, *_ = self._heads(x, [projection], [norm], coordinates, shape)
        mixed = self._shared_attention(shape, queries, *context)
        return self.linear(mixed, self.take(f"{name}.o_proj.weight", self._width, inner))

    def turned_heads(
        self, x: ir.Value, projection: Tensor, norm: Tensor, coordinates: ir.Value, shape: Attention
    ) -> ir.Value:
        """One projection, as `shape.heads` heads that are normed and turned."""
        return self._heads(x, [projection], [norm], coordinates, shape)[0]

    def masked_attention(self, shape: Attention, *inputs: Operand) -> Sequence[ir.Value]:
        """Of heads that are ready. Returns the mixed values and the updated caches."""
        return self._masked_attention(shape, *inputs)

    def unweighted_norm(self, x: ir.Value, width: int) -> ir.Value:
        return self._scaled_norm(x, np.ones(width, self.activations.dtype))

    @abstractmethod
    def linear(self, x: ir.Value, tensor: Tensor, *, exact: bool = False) -> ir.Value:
        """An `exact` product is never quantised."""

    @abstractmethod
    def plain_heads(
        self,
        x: ir.Value,
        projections: Sequence[Tensor],
        norms: Sequence[Tensor],
        coordinates: ir.Value,
        shape: Attention,
    ) -> Sequence[ir.Value]:
        """Turned queries and keys, and values with no norm. The first two have `norms`, which
        hold the scale of the scores, or else none and the usual scale.
        """

    @abstractmethod
    def sigmoid_gate(self, x: ir.Value, gates: ir.Value) -> ir.Value: ...

    @abstractmethod
    def mean(self, x: ir.Value, count: int) -> ir.Value:
        """Over the middle axis of an fp32 [n, count, width]."""

    @abstractmethod
    def draw(self, logits: ir.Value, vocabulary: int) -> ir.Value:
        """From fp32 logits, with the graph's inputs as its settings."""

    def _router_logits(self, residual: ir.Value, name: str, experts: int) -> ir.Value:
        """In fp32."""
        scale = self.take(f"{name}.scale", self._width)
        root = np.float32(self._width**-0.5)
        weight = self.computed(scale.name, self._width, lambda: scale.read() * root, scale)
        projection = self.take(f"{name}.proj.weight", experts, self._width)
        return self._wide_linear(self._scaled_norm(self.widened(residual), weight), projection)

    @abstractmethod
    def _embedding(self, table: ir.ExternalTensor) -> ir.Value: ...

    @abstractmethod
    def _scaled_norm(self, x: ir.Value, weight: Operand) -> ir.Value: ...

    @abstractmethod
    def _wide_linear(self, x: ir.Value, tensor: Tensor) -> ir.Value:
        """From fp32 to fp32."""

    @abstractmethod
    def _gated_mlp(
        self, x: ir.Value, name: str, gate: Tensor, up: Tensor, down: Tensor, bulk: bool, silu: bool
    ) -> ir.Value: ...

    @abstractmethod
    def _experts(
        self, x: ir.Value, logits: ir.Value, weights: ExpertWeights, chosen: int
    ) -> Sequence[ir.Value]: ...

    @abstractmethod
    def _heads(
        self,
        x: ir.Value,
        projections: Sequence[Tensor],
        norms: Sequence[Tensor],
        coordinates: ir.Value,
        shape: Attention,
    ) -> Sequence[ir.Value]:
        """Queries, and given more projections keys and values: normed, and the first two turned."""

    @abstractmethod
    def _masked_attention(self, shape: Attention, *inputs: Operand) -> Sequence[ir.Value]: ...

    @abstractmethod
    def _shared_attention(self, shape: Attention, *inputs: Operand) -> ir.Value: ...
