"""The vision tower: one picture's patches to its soft tokens, with no padding."""

import numpy as np
import onnx_ir as ir

from gemkiln.bundle import contract
from gemkiln.bundle.manifest import Precision
from gemkiln.bundle.model import Model, VisionModel
from gemkiln_export.checkpoint.inventory import Inventory
from gemkiln_export.graphs.attention_body import attention_body
from gemkiln_export.graphs.builder import Builder, ModelBuilder, Operand
from gemkiln_export.graphs.components import Components, as_stored
from gemkiln_export.weights.file import WeightFile

TOWER = "vision_tower"
PROJECTION = "embed_vision.embedding_projection.weight"
LINEAR = "linear.weight"


def build_vision(
    model: Model, precision: Precision, inventory: Inventory, file: WeightFile
) -> bytes:
    vision = model.vision
    b = ModelBuilder("vision", contract.vision(model))
    c = Components(b, inventory, file, precision, vision.width, vision.epsilon)
    coordinates = b.inputs["patch_positions"]
    context = _everything_visible(b, vision, precision)
    x = _embed(c, vision)
    for index in range(vision.layers):
        layer = f"{c.names.vision}.{TOWER}.encoder.layers.{index}"
        normed = c.norm(x, f"{layer}.input_layernorm")
        attended, _ = c.attention(
            normed, f"{layer}.self_attn", vision.attention, coordinates, context, LINEAR
        )
        x = b.op("Add", x, c.norm(attended, f"{layer}.post_attention_layernorm"))
        normed = c.norm(x, f"{layer}.pre_feedforward_layernorm")
        fed = c.gated_mlp(normed, f"{layer}.mlp", vision.mlp_width, LINEAR)
        x = b.op("Add", x, c.norm(fed, f"{layer}.post_feedforward_layernorm"))
    projection = c.take(f"{c.names.vision}.{PROJECTION}", model.text.width, vision.width)
    soft_tokens = c.linear(c.norm(_pool(c, x, vision)), projection, exact=True)
    return b.finish([soft_tokens], [attention_body()])


def _embed(c: Components, vision: VisionModel) -> ir.Value:
    b, name = c.b, f"{c.names.vision}.{TOWER}.patch_embedder"
    centred = b.op("Mul", b.op("Sub", b.inputs["pixels"], 0.5), 2.0)
    projection = c.take(f"{name}.input_proj.weight", vision.width, 3 * vision.patch_size**2)
    places = c.take(f"{name}.position_embedding_table", 2, vision.max_position, vision.width)
    table = b.op("Reshape", c.table(places, as_stored(places)), [-1, vision.width])
    rows = b.op("Add", b.inputs["patch_positions"], np.array([0, vision.max_position], np.int32))
    across, down = (
        b.op(
            "Cast", b.op("Gather", table, b.op("Gather", rows, axis, axis=1)), to=ir.DataType.FLOAT
        )
        for axis in (0, 1)
    )
    return b.op("Add", c.linear(centred, projection, exact=True), b.op("Add", across, down))


def _pool(c: Components, x: ir.Value, vision: VisionModel) -> ir.Value:
    b = c.b
    cells = b.op("Reshape", x, [-1, vision.pool_size**2, vision.width])
    pooled = b.op("Mul", b.op("ReduceMean", cells, [1], keepdims=0), vision.width**0.5)
    if not vision.standardize:
        return pooled
    bias, scale = (
        c.table(c.take(f"{c.names.vision}.{TOWER}.std_{part}", vision.width))
        for part in ("bias", "scale")
    )
    return b.op("Mul", b.op("Sub", pooled, bias), scale)


def _everything_visible(b: Builder, vision: VisionModel, precision: Precision) -> list[Operand]:
    """Attention's context with an empty cache, where each patch sees the whole batch."""
    caches = [
        b.op(
            "Constant",
            value=ir.tensor(
                np.zeros((0, *map(int, port.shape[1:])), ir.DataType(port.element).numpy())
            ),
        )
        for port in contract.cache_ports(0, vision.attention, contract.cache_element(precision))
    ]
    count = b.op("Shape", b.inputs["pixels"], end=1)
    zeros = b.op("Expand", np.int32(0), count)
    seen = b.op("Cast", b.op("Concat", [0, 0, 0], count, axis=0), to=ir.DataType.INT32)
    visible = b.op("Expand", seen, b.op("Concat", count, [4], axis=0))
    return [*caches, np.zeros((1, 0), np.int32), zeros, zeros, zeros, visible]
