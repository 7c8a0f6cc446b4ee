"""The graphs' inputs and outputs: the exporter declares these, and the runtime checks and feeds
them. docs/bundle.md gives their meaning.
"""

import math
from dataclasses import dataclass
from enum import IntEnum

from gemkiln.bundle.manifest import Precision
from gemkiln.bundle.model import Assistant, Attention, LayerKind, Model, TextModel

DOMAIN = "ai.gemkiln"
OPSETS = {"": 23, DOMAIN: 1}
IR_VERSION = 11
PAGE_TOKENS = 64
DRAW_BLOCK = 512
NOISE_KEY = 0x9E3C6B5AD7F41A2B


class Element(IntEnum):
    """ONNX's own numbers and names for element types."""

    FLOAT = 1
    INT8 = 3
    INT32 = 6
    UINT64 = 13
    BFLOAT16 = 16


ELEMENT_BYTES = {Element.FLOAT: 4, Element.BFLOAT16: 2, Element.INT8: 1}
# In an int8 cache, each head of each token has an fp32 scale.
SCALE_BYTES = 4


class RowKind(IntEnum):
    TEXT = 0
    IMAGE = 1
    CANVAS = 2


@dataclass(frozen=True)
class Port:
    name: str
    element: Element
    shape: tuple[int | str, ...]


@dataclass(frozen=True)
class Signature:
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]


def page_table(kind: LayerKind) -> str:
    return f"{kind}_page_table"


def visible(kind: LayerKind) -> str:
    return f"{kind}_visible"


def updated(cache: str) -> str:
    return f"updated_{cache}"


def cache_element(precision: Precision) -> Element:
    return Element.FLOAT if precision == "full" else Element.BFLOAT16


def cache_ports(index: int, layer: Attention, element: Element) -> tuple[Port, Port]:
    pages = (f"{layer.kind}_pages", layer.kv_heads)
    size = layer.head_size + SCALE_BYTES * (element == Element.INT8)
    return (
        Port(f"keys_{index}", element, (*pages, size, PAGE_TOKENS)),
        Port(f"values_{index}", element, (*pages, PAGE_TOKENS, size)),
    )


def page_bytes(layer: Attention, element: Element) -> int:
    """Of one layer's keys and values."""
    ports = cache_ports(0, layer, element)
    return sum(math.prod(map(int, port.shape[1:])) for port in ports) * ELEMENT_BYTES[element]


def backbone(text: TextModel, cache: Element) -> Signature:
    per_row = ("token_ids", "row_kinds", "positions", "sequences", "writes")
    caches = [
        port for index, layer in enumerate(text.layers) for port in cache_ports(index, layer, cache)
    ]
    return Signature(
        inputs=(
            *(Port(name, Element.INT32, ("rows",)) for name in per_row),
            Port("vectors", Element.FLOAT, ("rows", text.width)),
            *(Port(visible(kind), Element.INT32, ("rows", 4)) for kind in text.kinds),
            *(Port(page_table(kind), Element.INT32, ("tables", "slots")) for kind in text.kinds),
            *caches,
        ),
        outputs=(
            Port("hidden", Element.FLOAT, ("rows", text.width)),
            Port("routes", Element.INT32, (len(text.layers), "rows", text.experts_per_token)),
            *(Port(updated(port.name), port.element, port.shape) for port in caches),
        ),
    )


def head(text: TextModel) -> Signature:
    chosen = ("chosen",)
    return Signature(
        inputs=(
            Port("hidden", Element.FLOAT, ("rows", text.width)),
            Port("chosen_rows", Element.INT32, chosen),
            Port("temperature", Element.FLOAT, chosen),
            Port("draw_temperature", Element.FLOAT, chosen),
            Port("top_k", Element.INT32, chosen),
            Port("top_p", Element.FLOAT, chosen),
            Port("counters", Element.UINT64, chosen),
            Port("dropped_mass", Element.FLOAT, chosen),
        ),
        outputs=(
            Port("argmax", Element.INT32, chosen),
            Port("drawn", Element.INT32, chosen),
            Port("entropy", Element.FLOAT, chosen),
            Port("soft_embedding", Element.FLOAT, ("chosen", text.width)),
        ),
    )


def mask_words(vocabulary: int) -> int:
    return -(-vocabulary // 32)


def draw_ports(vocabulary: int) -> tuple[Port, ...]:
    """What Draw takes after the logits."""
    return (
        Port("temperature", Element.FLOAT, ("rows",)),
        Port("top_k", Element.INT32, ("rows",)),
        Port("top_p", Element.FLOAT, ("rows",)),
        Port("counters", Element.UINT64, ("rows",)),
        Port("allowed", Element.INT32, ("masks", mask_words(vocabulary))),
    )


def _drawn_ports(vocabulary: int) -> tuple[Port, Port]:
    return Port("drawn", Element.INT32, ("rows",)), Port(
        "logits", Element.FLOAT, ("rows", vocabulary)
    )


def next_token(text: TextModel, table: Element) -> Signature:
    return Signature(
        inputs=(
            Port("hidden", Element.FLOAT, ("rows", text.width)),
            Port("table", table, (text.vocabulary, text.width)),
            *draw_ports(text.vocabulary),
        ),
        outputs=_drawn_ports(text.vocabulary),
    )


def shared_cache(text: TextModel, kind: LayerKind, cache: Element) -> tuple[Port, Port]:
    index = text.last_layer(kind)
    return cache_ports(index, text.layers[index], cache)


def assistant(text: TextModel, drafter: Assistant, cache: Element) -> Signature:
    kinds = drafter.kinds
    return Signature(
        inputs=(
            *(Port(name, Element.INT32, ("rows",)) for name in ("token_ids", "positions")),
            Port("states", Element.FLOAT, ("rows", text.width)),
            *(Port(visible(kind), Element.INT32, ("rows", 2)) for kind in kinds),
            *(Port(page_table(kind), Element.INT32, ("rows", "slots")) for kind in kinds),
            *(port for kind in kinds for port in shared_cache(text, kind, cache)),
            *draw_ports(text.vocabulary),
        ),
        outputs=(
            *_drawn_ports(text.vocabulary),
            Port("next_states", Element.FLOAT, ("rows", text.width)),
        ),
    )


def vision(model: Model) -> Signature:
    return Signature(
        inputs=(
            Port("pixels", Element.FLOAT, ("patches", 3 * model.vision.patch_size**2)),
            Port("patch_positions", Element.INT32, ("patches", 2)),
        ),
        outputs=(Port("soft_tokens", Element.FLOAT, ("tokens", model.text.width)),),
    )
