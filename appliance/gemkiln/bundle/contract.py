"""The graphs' inputs and outputs: the exporter declares these, and the runtime checks and feeds
them. docs/bundle.md gives their meaning.
"""

import math
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

from gemkiln.bundle.manifest import Precision, Target
from gemkiln.bundle.model import Assistant, Attention, DeltaNet, LayerKind, TextModel, VisionModel

DOMAIN = "ai.gemkiln"
OPSETS = {"": 23, DOMAIN: 1}
# ONNX Runtime's own operators, of which CUDA graphs use the experts.
STOCK_DOMAIN = "com.microsoft"
IR_VERSION = 11
PAGE_TOKENS = 64
# In a page table, an entry whose page has been freed or was never taken.
NO_PAGE = -1
# In `writes`, on the CPU: the row's key and value are stored, and its final state is not read.
WRITES_ONLY = 2
# The kind of page that holds a hybrid's recurrent state, and the most rows in such a page's log.
RECURRENT, LOGGED_ROWS = "recurrent", 17

# The largest head of a DeltaNet that its CUDA kernel takes.
CUDA_DELTA_SIZE = 128

DRAW_BLOCK = 512
NOISE_KEY = 0x9E3C6B5AD7F41A2B
# The inputs that share a scale in QMoE, and the multiple of which its widths must be.
EXPERT_BLOCK, EXPERT_TILE = 32, 64
EXPERT_BITS: dict[Precision, int] = {"q4": 4, "q4-small": 4, "q8": 8, "full": 16}
# The probability that a quantised model's soft embedding may leave out. The reference's own
# rounding of a probability near 1 to bf16 is twice this.
DROPPED_MASS = 2.0**-10


class Element(IntEnum):
    """ONNX's own numbers and names for element types."""

    FLOAT = 1
    UINT8 = 2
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


class Passage(NamedTuple):
    """One sequence's part of a run, as ops/cpu/delta_arguments.h defines it."""

    source: int
    kept: int
    target: int
    logged: int
    first_row: int
    rows: int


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


def activations(target: Target) -> Element:
    return Element.FLOAT if target == "cpu" else Element.BFLOAT16


def cache_element(precision: Precision, target: Target = "cpu") -> Element:
    return activations(target) if precision == "full" else Element.BFLOAT16


def expert_attributes(chosen: int, precision: Precision) -> dict[str, int | str]:
    """Of MoE, or of QMoE on plainly packed weights. Gate and up alternate by row."""
    common: dict[str, int | str] = {
        "k": chosen,
        "normalize_routing_weights": 1,
        "activation_type": "geglu",
        "swiglu_fusion": 1,
    }
    if precision == "full":
        return common
    bits = EXPERT_BITS[precision]
    return common | {"expert_weight_bits": bits, "block_size": EXPERT_BLOCK, "weights_prepacked": 0}


def product_attributes(outputs: int, inputs: int, bits: int) -> dict[str, int]:
    """Of MatMulNBits, whose weights are packed as QMoE's are."""
    return {"N": outputs, "K": inputs, "bits": bits, "block_size": EXPERT_BLOCK}


def table_port(text: TextModel, element: Element = Element.BFLOAT16) -> Port:
    return Port("table", element, (text.vocabulary, text.width))


def _shared_table(text: TextModel, target: Target) -> tuple[Port, ...]:
    """CPU graphs all map one file. On a GPU they share a copy by taking it as an input."""
    return (table_port(text),) if target == "cuda" else ()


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


def recurrent_ports(net: DeltaNet | None) -> list[Port]:
    """Each DeltaNet layer's state, and its log of the rows that came after that state."""
    if net is None:
        return []
    shapes = {
        "states": (net.value_heads, net.key_size, net.value_size),
        "logs": (net.taps - 1 + LOGGED_ROWS, net.channels + 2 * net.value_heads),
    }
    return [
        Port(f"{name}_{layer}", Element.FLOAT, (f"{RECURRENT}_pages", *shape))
        for layer in net.layers
        for name, shape in shapes.items()
    ]


def recurrent_page_bytes(net: DeltaNet) -> int:
    elements = sum(math.prod(map(int, port.shape[1:])) for port in recurrent_ports(net))
    return elements * ELEMENT_BYTES[Element.FLOAT]


def backbone(text: TextModel, cache: Element, target: Target = "cpu") -> Signature:
    per_row = ("token_ids", "row_kinds", "positions", "sequences", "writes")
    caches = [
        port for index, layer in enumerate(text.layers) for port in cache_ports(index, layer, cache)
    ]
    caches += recurrent_ports(text.delta_net)
    passages = Port("passages", Element.INT32, ("tables", len(Passage._fields)))
    routes = Port("routes", Element.INT32, (len(text.layers), "rows", text.experts_per_token))
    return Signature(
        inputs=(
            *(Port(name, Element.INT32, ("rows",)) for name in per_row),
            Port("vectors", activations(target), ("rows", text.width)),
            *(Port(visible(kind), Element.INT32, ("rows", 4)) for kind in text.kinds),
            *(Port(page_table(kind), Element.INT32, ("tables", "slots")) for kind in text.kinds),
            *([passages] if text.delta_net else []),
            *caches,
            *_shared_table(text, target),
        ),
        outputs=(
            Port("hidden", activations(target), ("rows", text.width)),
            *([routes] if text.experts else []),
            *(Port(updated(port.name), port.element, port.shape) for port in caches),
        ),
    )


def head(text: TextModel, target: Target = "cpu") -> Signature:
    chosen = ("chosen",)
    return Signature(
        inputs=(
            Port("hidden", activations(target), ("rows", text.width)),
            Port("chosen_rows", Element.INT32, chosen),
            Port("temperature", Element.FLOAT, chosen),
            Port("draw_temperature", Element.FLOAT, chosen),
            Port("top_k", Element.INT32, chosen),
            Port("top_p", Element.FLOAT, chosen),
            Port("counters", Element.UINT64, chosen),
            *([Port("dropped_mass", Element.FLOAT, chosen)] if target == "cpu" else []),
            *_shared_table(text, target),
        ),
        outputs=(
            Port("argmax", Element.INT32, chosen),
            Port("drawn", Element.INT32, chosen),
            Port("entropy", Element.FLOAT, chosen),
            Port("soft_embedding", activations(target), ("chosen", text.width)),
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


def next_token(text: TextModel, table: Element, target: Target = "cpu") -> Signature:
    return Signature(
        inputs=(
            Port("hidden", activations(target), ("rows", text.width)),
            table_port(text, table),
            *draw_ports(text.vocabulary),
        ),
        outputs=_drawn_ports(text.vocabulary),
    )


def screen_port(text: TextModel) -> Port:
    """Panels of 32 tokens by blocks of 32 inputs. A block has int4 codes and 32 bf16 scales."""
    panels, blocks = -(-text.vocabulary // 32), -(-text.width // 32)
    return Port("screen", Element.UINT8, (panels, blocks, 32 * 32 // 2 + 32 * 2))


def screened_draw(text: TextModel) -> Signature:
    hidden, table, *settings = next_token(text, Element.BFLOAT16).inputs
    drawn, _ = _drawn_ports(text.vocabulary)
    return Signature((hidden, table, screen_port(text), *settings), (drawn,))


def shared_cache(text: TextModel, kind: LayerKind, cache: Element) -> tuple[Port, Port]:
    index = text.last_layer(kind)
    return cache_ports(index, text.layers[index], cache)


def assistant(
    text: TextModel, drafter: Assistant, cache: Element, target: Target = "cpu"
) -> Signature:
    kinds = drafter.kinds
    return Signature(
        inputs=(
            *(Port(name, Element.INT32, ("rows",)) for name in ("token_ids", "positions")),
            Port("states", activations(target), ("rows", text.width)),
            *(Port(visible(kind), Element.INT32, ("rows", 2)) for kind in kinds),
            *(Port(page_table(kind), Element.INT32, ("rows", "slots")) for kind in kinds),
            *(port for kind in kinds for port in shared_cache(text, kind, cache)),
            *draw_ports(text.vocabulary),
            *_shared_table(text, target),
        ),
        outputs=(
            *_drawn_ports(text.vocabulary),
            Port("next_states", activations(target), ("rows", text.width)),
        ),
    )


def vision(text: TextModel, tower: VisionModel, target: Target = "cpu") -> Signature:
    return Signature(
        inputs=(
            Port("pixels", Element.FLOAT, ("patches", 3 * tower.patch_size**2)),
            Port("patch_positions", Element.INT32, ("patches", 2)),
        ),
        outputs=(Port("soft_tokens", activations(target), ("tokens", text.width)),),
    )
