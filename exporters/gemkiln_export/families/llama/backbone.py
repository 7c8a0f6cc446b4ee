"""The backbone of a Llama, and what Qwen3.5 adds to it."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from gemkiln.bundle import contract
from gemkiln.bundle.model import Attention, DeltaNet, Model
from gemkiln_export.checkpoint.inventory import Tensor
from gemkiln_export.families.family import Lowering
from gemkiln_export.families.llama.tensors import plus_one, reordered
from gemkiln_export.graphs.builder import ModelBuilder
from gemkiln_export.graphs.components import Components
from gemkiln_export.graphs.targets import COMPONENTS
from gemkiln_export.weights.packing import Format

# A layer's output, and its updated buffers.
Mixed = tuple[ir.Value, Sequence[ir.Value]]


def build_backbone(lowering: Lowering, embedding: ir.ExternalTensor) -> bytes:
    text, precision, target = lowering.model.text, lowering.precision, lowering.target
    cache = contract.cache_element(precision, target)
    b = ModelBuilder("backbone", contract.backbone(text, cache, target))
    dense = Format.INT4 if precision == "q4-small" else Format.INT8
    c = COMPONENTS[target](
        b, lowering.inventory, lowering.file, precision, text.width, text.epsilon, dense
    )
    parts, attending = _Parts(c, lowering.model), enumerate(text.layers)
    caches: list[ir.Value] = []
    states: list[ir.Value] = []
    x = c.embedded(embedding, b.inputs["token_ids"], scaled=False)
    for index in range(text.depth):
        layer = f"{c.names.text}.layers.{index}"
        normed = parts.norm(x, f"{layer}.input_layernorm")
        if (net := text.delta_net) and index in net.layers:
            mixed, updated = parts.delta_net(normed, f"{layer}.linear_attn", index, net)
            states += updated
        else:
            mixed, updated = parts.attention(normed, f"{layer}.self_attn", *next(attending))
            caches += updated
        x = b.op("Add", x, mixed)
        read = c.if_read(x) if index == text.depth - 1 else x
        normed = parts.norm(read, f"{layer}.post_attention_layernorm")
        fed = c.gated_mlp(normed, f"{layer}.mlp", text.mlp_width, bulk=True, silu=True)
        x = b.op("Add", x, fed)
    return c.finish([parts.norm(x, f"{c.names.text}.norm"), *caches, *states])


class _Parts:
    def __init__(self, c: Components, model: Model) -> None:
        self._c, self._is_qwen = c, model.architecture == "qwen3_5"
        self._width, self._epsilon = model.text.width, model.text.epsilon
        self._coordinates = c.b.op("Unsqueeze", c.b.inputs["positions"], [1])

    def norm(self, x: ir.Value, name: str) -> ir.Value:
        weight = self._c.take(f"{name}.weight", self._width)
        return self._c.norm_by(x, plus_one(weight) if self._is_qwen else weight)

    def attention(self, x: ir.Value, name: str, number: int, shape: Attention) -> Mixed:
        """`number` counts the attention layers alone."""
        c, size, inner = self._c, shape.head_size, shape.heads * shape.head_size
        queries = self._matrix(f"{name}.q_proj", 2 * inner if self._is_qwen else inner)
        keys, values = (self._matrix(f"{name}.{part}_proj", shape.kv_heads * size) for part in "kv")
        gates, norms = None, []
        if self._is_qwen:
            order = _turning_order(shape)
            # Each head has its query's rows, and then its gate's.
            rows = np.arange(2 * inner).reshape(shape.heads, 2, size)
            gates = c.linear(x, reordered(queries, rows[:, 1], ".gates"))
            queries = reordered(queries, rows[:, 0, order])
            keys = reordered(keys, np.arange(keys.shape[0]).reshape(-1, size)[:, order])
            norms = [
                plus_one(c.take(f"{name}.q_norm.weight", size), order, size**-0.5),
                plus_one(c.take(f"{name}.k_norm.weight", size), order),
            ]
        heads = c.plain_heads(x, [queries, keys, values], norms, self._coordinates, shape)
        context = [f"keys_{number}", f"values_{number}", contract.page_table(shape.kind)]
        context += ["positions", "sequences", "writes", contract.visible(shape.kind)]
        mixed, *caches = c.masked_attention(shape, *heads, *(c.b.inputs[port] for port in context))
        mixed = mixed if gates is None else c.sigmoid_gate(mixed, gates)
        return c.linear(mixed, c.take(f"{name}.o_proj.weight", self._width, inner)), caches

    def delta_net(self, x: ir.Value, name: str, index: int, net: DeltaNet) -> Mixed:
        c, heads, inner = self._c, net.value_heads, net.value_heads * net.value_size
        projected = [
            c.linear(x, self._matrix(f"{name}.in_proj_qkv", net.channels)),
            # These two are small, and an error in them would build up in the state.
            c.linear(x, self._matrix(f"{name}.in_proj_a", heads), exact=True),
            c.linear(x, self._matrix(f"{name}.in_proj_b", heads), exact=True),
            c.linear(x, self._matrix(f"{name}.in_proj_z", inner)),
        ]
        weights = [
            c.take(f"{name}.conv1d.weight", net.channels, 1, net.taps),
            c.take(f"{name}.A_log", heads),
            c.take(f"{name}.dt_bias", heads),
            c.take(f"{name}.norm.weight", net.value_size),
        ]
        mixed, *updated = c.b.custom(
            "DeltaNet",
            *map(c.widened, projected),
            *(c.table(weight, Format.FLOAT) for weight in weights),
            *(c.b.inputs[port] for port in (f"states_{index}", f"logs_{index}", "passages")),
            outputs=3,
            epsilon=self._epsilon,
        )
        output = c.take(f"{name}.out_proj.weight", self._width, inner)
        return c.linear(c.narrowed(mixed), output), updated

    def _matrix(self, name: str, outputs: int) -> Tensor:
        return self._c.take(f"{name}.weight", outputs, self._width)


def _turning_order(shape: Attention) -> NDArray[np.intp]:
    """Qwen3.5 turns dimension i with i + pairs, and our operators turn it with i + size / 2.
    Queries and keys in this order give the same scores.
    """
    pairs, half = shape.rotary.pairs, shape.head_size // 2
    first, second, still, rest = np.split(np.arange(2 * half), [pairs, 2 * pairs, half + pairs])
    return np.concatenate([first, still, second, rest])
