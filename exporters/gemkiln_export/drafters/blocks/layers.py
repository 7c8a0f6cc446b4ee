"""A block drafter's layers, as two graphs: one caches the target's rows, and one runs blocks."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from gemkiln.bundle import contract
from gemkiln.bundle.blocks import LAYER_INPUT, BlockModel
from gemkiln.bundle.model import Attention
from gemkiln_export.checkpoint.names import HEAD
from gemkiln_export.drafters.blocks.head import soft_capped
from gemkiln_export.drafters.blocks.tensors import EMBEDDING, columns, scaled
from gemkiln_export.graphs.components import Components, as_stored


def build_context(c: Components, drafter: BlockModel) -> bytes:
    """Every layer takes its keys and values from the same mix of the tapped residuals."""
    b, width = c.b, drafter.width
    taps = [b.inputs[f"{LAYER_INPUT}{tap + 1}"] for tap in drafter.taps]
    mix = c.take("fc.weight", width, len(taps) * width)
    x = c.norm(c.linear(b.op("Concat", *taps, axis=1), mix), "hidden_norm")
    layers = _Layers(c, drafter)
    caches: list[ir.Value] = []
    for index, shape in enumerate(drafter.layers):
        keys, values = layers.keys_and_values(x, index)
        # Masked attention writes the cache. The rows see nothing, so any queries will do.
        caches += layers.attend(index, _with_key_heads(shape), keys, keys, values)[1:]
    return c.finish(caches)


def build_block(
    c: Components, drafter: BlockModel, table: ir.ExternalTensor, target_scale: float
) -> bytes:
    """`table` is the target's embedding, which the target multiplies by `target_scale`."""
    b, layers = c.b, _Layers(c, drafter)
    caches: list[ir.Value] = []
    if drafter.own_embedding:
        own = c.take(EMBEDDING, drafter.vocabulary, drafter.width)
        embedding = c.table(own, as_stored(own))
    else:
        embedding = b.inputs.get("table") or b.initializer(table)
    x = b.cast(b.op("Gather", embedding, b.inputs["token_ids"]), np.float32)
    x = c.narrowed(b.op("Mul", x, float(drafter.embedding_scale or target_scale)))
    for index in range(len(drafter.layers)):
        attended, updated = layers.attention(c.norm(x, f"layers.{index}.input_layernorm"), index)
        caches += updated
        x = layers.rest_of_layer(x, attended, f"layers.{index}")
    x = c.norm(b.op("Gather", x, b.inputs["chosen_rows"]), "norm")
    if not drafter.head_tokens:
        return c.finish([x, *caches])
    logits = c.widened(c.linear(x, c.take(HEAD, drafter.head_tokens, drafter.width)))
    return c.finish([x, soft_capped(b, logits, drafter.soft_cap), *caches])


class _Layers:
    """Qwen3's formulas, or those of Gemma 4's global layers."""

    def __init__(self, c: Components, drafter: BlockModel) -> None:
        self._c, self._drafter, self._is_gemma = c, drafter, drafter.formulas == "gemma4"
        self._coordinates = c.b.op("Unsqueeze", c.b.inputs["positions"], [1])

    def keys_and_values(self, x: ir.Value, index: int) -> tuple[ir.Value, ir.Value]:
        c, shape, name = self._c, self._drafter.layers[index], f"layers.{index}.self_attn"
        size, width = shape.head_size, self._drafter.width
        projection = c.take(f"{name}.k_proj.weight", shape.kv_heads * size, width)
        norm = c.take(f"{name}.k_norm.weight", size)
        keys = c.turned_heads(x, projection, norm, self._coordinates, _with_key_heads(shape))
        if shape.has_values:
            values = c.linear(x, c.take(f"{name}.v_proj.weight", *projection.shape))
        else:
            values = c.linear(x, columns(projection, 0, width))  # the same, under another name
        if self._is_gemma:
            values = c.unweighted_norm(c.b.op("Reshape", values, [-1, size]), size)
        return keys, c.b.op("Reshape", values, [-1, shape.kv_heads, size])

    def attend(self, index: int, shape: Attention, *heads: ir.Value) -> Sequence[ir.Value]:
        names = [f"keys_{index}", f"values_{index}", contract.page_table(shape.kind)]
        names += ["positions", "sequences", "writes", contract.visible(shape.kind)]
        return self._c.masked_attention(shape, *heads, *(self._c.b.inputs[name] for name in names))

    def attention(self, x: ir.Value, index: int) -> tuple[ir.Value, Sequence[ir.Value]]:
        c, shape, name = self._c, self._drafter.layers[index], f"layers.{index}.self_attn"
        inner, width = shape.heads * shape.head_size, self._drafter.width
        norm = c.take(f"{name}.q_norm.weight", shape.head_size)
        # Masked attention has no scale of its own.
        norm = norm if self._is_gemma else scaled(norm, shape.head_size**-0.5)
        projection = c.take(f"{name}.q_proj.weight", inner, width)
        queries = c.turned_heads(x, projection, norm, self._coordinates, shape)
        mixed, *caches = self.attend(index, shape, queries, *self.keys_and_values(x, index))
        return c.linear(mixed, c.take(f"{name}.o_proj.weight", width, inner)), caches

    def rest_of_layer(self, x: ir.Value, attended: ir.Value, layer: str) -> ir.Value:
        c, b, width, inner = self._c, self._c.b, self._drafter.width, self._drafter.mlp_width
        if self._is_gemma:
            x = b.op("Add", x, c.norm(attended, f"{layer}.post_attention_layernorm"))
            fed = c.gated_mlp(
                c.norm(x, f"{layer}.pre_feedforward_layernorm"), f"{layer}.mlp", inner
            )
            x = b.op("Add", x, c.norm(fed, f"{layer}.post_feedforward_layernorm"))
            return b.op("Mul", x, c.table(c.take(f"{layer}.layer_scalar", 1)))
        x = b.op("Add", x, attended)
        fed = c.norm(x, f"{layer}.post_attention_layernorm")
        gate, up = (
            c.linear(fed, c.take(f"{layer}.mlp.{part}_proj.weight", inner, width))
            for part in ("gate", "up")
        )
        opened = b.op("Mul", b.op("Mul", gate, b.op("Sigmoid", gate)), up)
        down = c.take(f"{layer}.mlp.down_proj.weight", width, inner)
        return b.op("Add", x, c.linear(opened, down))


def _with_key_heads(shape: Attention) -> Attention:
    return shape.model_copy(update={"heads": shape.kv_heads})
