"""The backbone: encoder and decoder in one graph, told apart by each row's data."""

import numpy as np
import onnx_ir as ir

from gemkiln.bundle import contract
from gemkiln.bundle.contract import RowKind
from gemkiln.bundle.model import Model, TextModel
from gemkiln_export.families.family import Lowering
from gemkiln_export.graphs.builder import ModelBuilder
from gemkiln_export.graphs.components import Components
from gemkiln_export.graphs.targets import COMPONENTS
from gemkiln_export.weights.packing import Format


def build_backbone(lowering: Lowering, embedding: ir.ExternalTensor) -> bytes:
    model, precision, target = lowering.model, lowering.precision, lowering.target
    text, cache = model.text, contract.cache_element(precision, target)
    b = ModelBuilder("backbone", contract.backbone(text, cache, target))
    dense = Format.INT4 if precision == "q4-small" else Format.INT8
    c = COMPONENTS[target](
        b, lowering.inventory, lowering.file, precision, text.width, text.epsilon, dense
    )
    row_kinds = b.op("Unsqueeze", b.inputs["row_kinds"], [1])
    coordinates = b.op("Unsqueeze", b.inputs["positions"], [1])
    x = _embed(c, model, embedding, row_kinds)
    caches: list[ir.Value] = []
    routes: list[ir.Value] = []
    for index, attention in enumerate(text.layers):
        layer = f"{c.names.text}.layers.{index}"
        context = [port.name for port in contract.cache_ports(index, attention, cache)]
        context += [contract.page_table(attention.kind), "positions", "sequences", "writes"]
        is_last, visible = index == len(text.layers) - 1, b.inputs[contract.visible(attention.kind)]
        attended, updated = c.attention(
            c.norm(x, f"{layer}.input_layernorm"),
            f"{layer}.self_attn",
            attention,
            coordinates,
            [*(b.inputs[name] for name in context), c.if_read(visible) if is_last else visible],
        )
        caches += updated
        x = b.op("Add", x, c.norm(attended, f"{layer}.post_attention_layernorm"))
        fed, chosen = _feed_forward(c, c.if_read(x) if is_last else x, layer, text)
        if chosen is not None:
            routes.append(b.op("Unsqueeze", chosen, [0]))
        x = b.op("Add", x, fed)
        x = b.op("Mul", x, b.op("Gather", _layer_scalars(c, index), row_kinds))
    hidden = c.norm(x, f"{c.names.text}.norm")
    return c.finish([hidden, *([b.op("Concat", *routes, axis=0)] if routes else []), *caches])


def _embed(c: Components, model: Model, table: ir.ExternalTensor, row_kinds: ir.Value) -> ir.Value:
    b, text, name = c.b, model.text, f"{c.names.text}.self_conditioning"
    vectors, tokens = b.inputs["vectors"], c.embedded(table, b.inputs["token_ids"])
    prompt = b.op("Where", b.op("Equal", row_kinds, np.int32(RowKind.IMAGE)), vectors, tokens)
    if not model.denoising:
        return prompt
    signal = c.narrowed(b.op("Mul", c.widened(vectors), text.width**0.5))
    signal = c.norm(signal, f"{name}.pre_norm")
    canvas = c.norm(b.op("Add", tokens, c.gated_mlp(signal, name, text.mlp_width)))
    return b.op("Where", b.op("Equal", row_kinds, np.int32(RowKind.CANVAS)), canvas, prompt)


def _feed_forward(
    c: Components, x: ir.Value, layer: str, text: TextModel
) -> tuple[ir.Value, ir.Value | None]:
    """The dense MLP, with any experts beside it, and the experts that each row chose."""
    sparse, chosen = c.experts(x, layer, text) if text.experts else (None, None)
    fed = c.norm(x, f"{layer}.pre_feedforward_layernorm")
    fed = c.gated_mlp(fed, f"{layer}.mlp", text.mlp_width, bulk=not text.experts)
    if sparse is not None:
        fed = c.b.op(
            "Add",
            c.norm(fed, f"{layer}.post_feedforward_layernorm_1"),
            c.norm(sparse, f"{layer}.post_feedforward_layernorm_2"),
        )
    return c.norm(fed, f"{layer}.post_feedforward_layernorm"), chosen


def _layer_scalars(c: Components, index: int) -> ir.Value:
    """One for each kind of row: the decoder's for a canvas, and otherwise the encoder's."""
    owners = [c.names.text if kind is RowKind.CANVAS else c.names.encoder for kind in RowKind]
    scalars = [c.take(f"{owner}.layers.{index}.layer_scalar", 1) for owner in owners]
    return c.computed(
        f"layer_scalars_{index}",
        len(scalars),
        lambda: np.concatenate([s.read() for s in scalars]),
        *scalars,
        dtype=c.activations.dtype,
    )
