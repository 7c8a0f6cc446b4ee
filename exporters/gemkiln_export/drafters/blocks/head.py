"""From a block's logits to its drafts: DSpark's Markov and confidence heads, and the draw."""

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from gemkiln.bundle.blocks import BlockModel, Markov
from gemkiln.errors import ExportError
from gemkiln_export.checkpoint.inventory import Tensor
from gemkiln_export.drafters.blocks.tensors import columns
from gemkiln_export.graphs.builder import Builder
from gemkiln_export.graphs.components import Components, as_stored
from gemkiln_export.weights.packing import Format

# Keeps the logarithm finite where a soft cap has saturated.
LEAST_GAP = 1e-6


def build_block_head(c: Components, drafter: BlockModel, target_cap: float) -> bytes:
    """Without a head of its own, the drafter is given the target's logits, with `target_cap`."""
    b, logits, features = c.b, c.b.inputs["head_logits"], [c.b.inputs["states"]]
    size = drafter.head_tokens or drafter.vocabulary
    if not drafter.head_tokens and drafter.soft_cap != target_cap:
        logits = soft_capped(b, _uncapped(b, logits, target_cap), drafter.soft_cap)
    if markov := drafter.markov:
        table = c.take("markov_head.markov_w1.weight", drafter.vocabulary, markov.rank)
        previous = b.op("Gather", c.table(table, as_stored(table)), b.inputs["token_ids"])
        features.append(b.cast(previous, c.activations.dtype))
        shift = c.take("markov_head.markov_w2.weight", size, markov.rank)
        gated = _gated(c, features, drafter.width, markov)
        logits = b.op("Add", logits, c.widened(c.linear(gated, shift)))
    logits = _spread(c, logits, size, drafter.vocabulary)
    outputs = [c.draw(logits, drafter.vocabulary), logits]
    if drafter.confidence:
        widths = [drafter.width]
        widths += [markov.rank] if markov and drafter.confidence == "state and token" else []
        chance = b.op("Sigmoid", _affine(c, "confidence_head.proj", features, widths, 1))
        outputs.append(b.op("Reshape", chance, [-1]))
    return c.finish(outputs)


def soft_capped(b: Builder, logits: ir.Value, cap: float) -> ir.Value:
    cap = float(cap)
    return b.op("Mul", b.op("Tanh", b.op("Div", logits, cap)), cap) if cap else logits


def _uncapped(b: Builder, logits: ir.Value, cap: float) -> ir.Value:
    if not (cap := float(cap)):
        return logits
    above, below = (b.op("Max", b.op(side, cap, logits), LEAST_GAP) for side in ("Add", "Sub"))
    return b.op("Mul", b.op("Log", b.op("Div", above, below)), cap / 2)


def _gated(c: Components, features: list[ir.Value], width: int, markov: Markov) -> ir.Value:
    if not markov.gated:
        return features[1]
    gate = _affine(c, "markov_head.gate_proj", features, [width, markov.rank], markov.rank)
    return c.b.op("Mul", c.narrowed(c.b.op("Sigmoid", gate)), features[1])


def _affine(
    c: Components, name: str, parts: list[ir.Value], widths: list[int], outputs: int
) -> ir.Value:
    """In fp32, of parts side by side. A CUDA graph cannot join parts of unequal widths."""
    weight, first = c.take(f"{name}.weight", outputs, sum(widths)), 0
    total = c.table(c.take(f"{name}.bias", outputs), Format.FLOAT)
    for part, width in zip(parts, widths, strict=False):
        product = c.linear(part, columns(weight, first, first + width), exact=True)
        total, first = c.b.op("Add", total, c.widened(product)), first + width
    return total


def _spread(c: Components, logits: ir.Value, size: int, vocabulary: int) -> ir.Value:
    """Over the target's vocabulary, so that a draw shares the target's noise."""
    if size == vocabulary:
        return c.b.op("Identity", logits) if logits.is_graph_input() else logits
    offsets = c.take("d2t", size, types=("I64", "I32"))

    def places() -> NDArray[np.int64]:
        return _places(offsets, vocabulary)

    found = c.computed("d2t", vocabulary, lambda: places().clip(0), offsets, dtype=np.int32)
    absent = c.computed("t2d", vocabulary, lambda: np.where(places() < 0, -np.inf, 0), offsets)
    return c.b.op("Add", c.b.op("Gather", logits, found, axis=1), absent)


def _places(offsets: Tensor, vocabulary: int) -> NDArray[np.int64]:
    """For each of the target's tokens, its number in the drafter's head, or -1."""
    own = np.arange(offsets.shape[0])
    tokens = own + offsets.read().astype(np.int64)
    if tokens.min() < 0 or tokens.max() >= vocabulary or len(np.unique(tokens)) < len(tokens):
        raise ExportError(
            "d2t does not give each of the drafter's tokens its own token of the target. "
            "Use a sound copy of the drafter."
        )
    places = np.full(vocabulary, -1)
    places[tokens] = own
    return places
