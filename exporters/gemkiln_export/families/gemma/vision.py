"""The vision tower: one picture's patches to its soft tokens, with no padding."""

import numpy as np
import onnx_ir as ir

from gemkiln.bundle import contract
from gemkiln.bundle.model import VisionModel
from gemkiln_export.families.family import Lowering
from gemkiln_export.graphs.builder import Builder, ModelBuilder, Operand
from gemkiln_export.graphs.components import Components, as_stored
from gemkiln_export.graphs.targets import COMPONENTS
from gemkiln_export.weights.packing import Format

TOWER, PROJECTOR = "vision_tower", "embed_vision"
LINEAR = "linear.weight"


def build_vision(lowering: Lowering) -> bytes:
    model, precision, target = lowering.model, lowering.precision, lowering.target
    vision = model.vision
    assert vision
    b = ModelBuilder("vision", contract.vision(model.text, vision, target))
    c = COMPONENTS[target](
        b, lowering.inventory, lowering.file, precision, vision.width, vision.epsilon
    )
    coordinates = b.inputs["patch_positions"]
    context = _everything_visible(b, vision, contract.cache_element(precision, target))
    x = _embed(c, vision)
    for index in range(vision.layers):
        layer = f"{c.names.tower}.encoder.layers.{index}"
        normed = c.norm(x, f"{layer}.input_layernorm")
        attended, _ = c.attention(
            normed, f"{layer}.self_attn", vision.attention, coordinates, context, LINEAR
        )
        x = b.op("Add", x, c.norm(attended, f"{layer}.post_attention_layernorm"))
        normed = c.norm(x, f"{layer}.pre_feedforward_layernorm")
        fed = c.gated_mlp(normed, f"{layer}.mlp", vision.mlp_width, LINEAR)
        x = b.op("Add", x, c.norm(fed, f"{layer}.post_feedforward_layernorm"))
    projection = c.take(
        f"{c.names.projector}.embedding_projection.weight", model.text.width, vision.width
    )
    soft_tokens = c.linear(
        c.norm(c.narrowed(_pool(c, c.widened(x), vision))), projection, exact=True
    )
    return c.finish([soft_tokens])


def _embed(c: Components, vision: VisionModel) -> ir.Value:
    b, name = c.b, f"{c.names.tower}.patch_embedder"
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
    patches = c.linear(c.narrowed(centred), projection, exact=True)
    return b.op("Add", patches, c.narrowed(b.op("Add", across, down)))


def _pool(c: Components, x: ir.Value, vision: VisionModel) -> ir.Value:
    b = c.b
    cells = b.op("Reshape", x, [-1, vision.pool_size**2, vision.width])
    pooled = b.op("Mul", c.mean(cells, vision.pool_size**2), vision.width**0.5)
    if not vision.standardize:
        return pooled
    bias, scale = (
        c.table(c.take(f"{c.names.tower}.std_{part}", vision.width), Format.FLOAT)
        for part in ("bias", "scale")
    )
    return b.op("Mul", b.op("Sub", pooled, bias), scale)


def _everything_visible(b: Builder, vision: VisionModel, cache: contract.Element) -> list[Operand]:
    """Attention's context with an empty cache, where each patch sees the whole batch."""
    caches = [
        b.op(
            "Constant",
            value=ir.tensor(
                np.zeros((0, *map(int, port.shape[1:])), ir.DataType(port.element).numpy())
            ),
        )
        for port in contract.cache_ports(0, vision.attention, cache)
    ]
    # The patches are counted as data: arithmetic on a shape would not run on a GPU.
    ones = b.op("Expand", 1.0, b.op("Shape", b.inputs["pixels"], end=1))
    zeros = b.cast(b.op("Sub", ones, ones), np.int32)
    seen = b.op("Mul", b.op("ReduceSum", ones), np.array([0, 0, 0, 1], np.float32))
    visible = b.cast(b.op("Mul", b.op("Unsqueeze", ones, [1]), seen), np.int32)
    return [*caches, np.zeros((1, 0), np.int32), zeros, zeros, zeros, visible]
