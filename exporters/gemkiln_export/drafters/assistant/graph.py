"""One step of Gemma 4's drafter: from a token and the state before it, to a draft of the next."""

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from gemkiln.bundle import contract
from gemkiln.bundle.manifest import Precision, Target
from gemkiln.bundle.model import Assistant, Centroids, TextModel
from gemkiln.errors import ExportError
from gemkiln_export.checkpoint.inventory import Inventory, Tensor
from gemkiln_export.checkpoint.names import HEAD
from gemkiln_export.graphs.builder import ModelBuilder
from gemkiln_export.graphs.components import Components, as_stored
from gemkiln_export.graphs.targets import COMPONENTS
from gemkiln_export.weights.file import WeightFile
from gemkiln_export.weights.packing import Format

TYPES = ir.DataType


def build_assistant(
    drafter: Assistant,
    text: TextModel,
    precision: Precision,
    target: Target,
    inventory: Inventory,
    file: WeightFile,
    embedding: ir.ExternalTensor,
) -> bytes:
    """`embedding` is the target's table. A draft cannot change the text, so q4 is int4 all over."""
    cache = contract.cache_element(precision, target)
    b = ModelBuilder("drafter", contract.assistant(text, drafter, cache, target))
    dense = Format.INT4 if precision in ("q4", "q4-small") else Format.INT8
    c = COMPONENTS[target](b, inventory, file, precision, drafter.width, drafter.epsilon, dense)
    tokens = c.embedded(embedding, b.inputs["token_ids"])
    joined = b.op("Concat", tokens, b.inputs["states"], axis=1)
    x = c.linear(joined, c.take("pre_projection.weight", drafter.width, 2 * text.width))
    coordinates = b.op("Unsqueeze", b.inputs["positions"], [1])
    for index, attention in enumerate(drafter.layers):
        layer, kind = f"model.layers.{index}", attention.kind
        context = [port.name for port in contract.shared_cache(text, kind, cache)]
        context += [contract.page_table(kind), contract.visible(kind)]
        attended = c.shared_attention(
            c.norm(x, f"{layer}.input_layernorm"),
            f"{layer}.self_attn",
            attention,
            coordinates,
            [b.inputs[name] for name in context],
        )
        x = b.op("Add", x, c.norm(attended, f"{layer}.post_attention_layernorm"))
        fed = c.norm(x, f"{layer}.pre_feedforward_layernorm")
        fed = c.gated_mlp(fed, f"{layer}.mlp", drafter.mlp_width)
        x = b.op("Add", x, c.norm(fed, f"{layer}.post_feedforward_layernorm"))
        x = b.op("Mul", x, c.table(c.take(f"{layer}.layer_scalar", 1)))
    x = c.norm(x, "model.norm")
    logits = _logits(c, x, drafter)
    drawn = c.draw(logits, text.vocabulary)
    states = c.linear(x, c.take("post_projection.weight", text.width, drafter.width))
    return c.finish([drawn, logits, states])


def _logits(c: Components, x: ir.Value, drafter: Assistant) -> ir.Value:
    table = c.take(c.names.embedding, drafter.vocabulary, drafter.width)
    if not drafter.tied_head:  # its own table then has no use
        table = c.take(HEAD, *table.shape)
    if drafter.centroids:
        return _clustered_logits(c, x, table, drafter.centroids)
    return c.widened(c.linear(x, table))


def _clustered_logits(c: Components, x: ir.Value, table: Tensor, centroids: Centroids) -> ir.Value:
    """Tokens outside the chosen clusters get minus infinity, and are never drafted."""
    b, (vocabulary, width) = c.b, table.shape
    order = c.take("masked_embedding.token_ordering", vocabulary, types=("I64", "I32", "F32"))
    members = c.computed(order.name, vocabulary, lambda: _token_ids(order), order, dtype=np.int32)
    centres = c.take("masked_embedding.centroids.weight", centroids.count, width)
    nearness = c.widened(c.linear(x, centres, exact=True))
    _, best = b.node("TopK", [nearness, [centroids.chosen]], 2, "", {})
    tokens = b.op("Gather", b.op("Reshape", members, [centroids.count, -1]), best)
    tokens = b.op("Reshape", tokens, [0, -1])
    rows = b.op("Cast", b.op("Gather", c.table(table, as_stored(table)), tokens), to=TYPES.FLOAT)
    scores = b.op("Squeeze", b.op("MatMul", rows, b.op("Unsqueeze", c.widened(x), [2])), [2])
    never = b.op("Unsqueeze", b.op("Expand", -np.inf, b.op("Shape", x, end=1)), [1])
    return b.op("ScatterElements", b.op("Expand", never, [1, vocabulary]), tokens, scores, axis=1)


def _token_ids(order: Tensor) -> NDArray[np.int32]:
    ids = order.read()
    if not np.array_equal(np.sort(ids), np.arange(len(ids))):
        raise ExportError(
            f"{order.name} does not list each token once. Use a sound copy of the drafter."
        )
    return ids.astype(np.int32)
