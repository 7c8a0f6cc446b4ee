"""A block drafter (DFlash or DSpark) as a bundle records it, and its graphs' inputs and outputs."""

from dataclasses import replace
from typing import Literal

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveInt

from gemkiln.bundle import contract
from gemkiln.bundle.contract import Element, Port, Signature
from gemkiln.bundle.manifest import Target
from gemkiln.bundle.model import Attention, LayerKind, Record, TextModel

LAYER_INPUT = "layer_input_"


class Markov(Record):
    """DSpark's head, which shifts a row's logits by the token before it."""

    rank: PositiveInt
    gated: bool = False


class BlockModel(Record):
    """Row j of a block stands j places after the newest token. Drafts start at `first_row`."""

    formulas: Literal["qwen3", "gemma4"] = "qwen3"
    vocabulary: PositiveInt
    width: PositiveInt
    mlp_width: PositiveInt
    layers: tuple[Attention, ...]
    epsilon: float
    # The target's layers whose outputs it reads. -1 is the embedding.
    taps: tuple[int, ...]
    target_layers: PositiveInt | None = None
    block_size: PositiveInt
    first_row: Literal[0, 1]
    mask_token: NonNegativeInt
    window: PositiveInt | None = None
    # Whether all rows of a block see the `window` positions before it, and not each its own.
    shared_window: bool = False
    causal: tuple[LayerKind, ...] = ()
    own_embedding: bool = False
    # None stands for the target's own scale.
    embedding_scale: float | None = None
    # The tokens of its own head. Without one it uses the target's.
    head_tokens: PositiveInt | None = None
    soft_cap: NonNegativeFloat = 0
    markov: Markov | None = None
    # What its confidence head reads, if it has one.
    confidence: Literal["state", "state and token"] | None = None

    @property
    def kinds(self) -> tuple[LayerKind, ...]:
        return tuple(dict.fromkeys(layer.kind for layer in self.layers))

    @property
    def most_drafts(self) -> int:
        return self.block_size - self.first_row

    @property
    def has_head_graph(self) -> bool:
        """If not, the target's head draws from its states."""
        return bool(self.head_tokens or self.markov or self.confidence)

    @property
    def windows(self) -> dict[str, int | None]:
        """For each of its kinds of page, how many positions a row sees, counting its own."""
        window = self.window and self.window + self.shared_window
        return {page_kind(kind): window if kind == "sliding" else None for kind in self.kinds}

    def page_bytes(self, element: Element) -> dict[str, int]:
        sizes = dict.fromkeys(self.windows, 0)
        for layer in self.layers:
            sizes[page_kind(layer.kind)] += contract.page_bytes(layer, element)
        return sizes


def page_kind(kind: LayerKind) -> str:
    return f"drafter_{kind}"


def tap_ports(drafter: BlockModel, target: Target) -> tuple[Port, ...]:
    """A layer's output is the next one's input."""
    element, shape = contract.activations(target), ("rows", drafter.width)
    return tuple(Port(f"{LAYER_INPUT}{tap + 1}", element, shape) for tap in drafter.taps)


def tapped(backbone: Signature, drafter: BlockModel | None, target: Target) -> Signature:
    taps = tap_ports(drafter, target) if drafter else ()
    return replace(backbone, outputs=(*backbone.outputs, *taps))


def context(drafter: BlockModel, cache: Element, target: Target) -> Signature:
    """Writes the keys and values of the target's rows."""
    inputs, updated = _cached(drafter, cache)
    return Signature((*inputs, *tap_ports(drafter, target)), updated)


def block(drafter: BlockModel, text: TextModel, cache: Element, target: Target) -> Signature:
    """Gives the final states of the `chosen_rows`, and their logits if it has its own head."""
    inputs, updated = _cached(drafter, cache)
    shares_table = target == "cuda" and not drafter.own_embedding
    size = drafter.head_tokens
    return Signature(
        inputs=(
            Port("token_ids", Element.INT32, ("rows",)),
            Port("chosen_rows", Element.INT32, ("chosen",)),
            *inputs,
            *([contract.table_port(text)] if shares_table else []),
        ),
        outputs=(
            Port("states", contract.activations(target), ("chosen", drafter.width)),
            *([Port("head_logits", Element.FLOAT, ("chosen", size))] if size else []),
            *updated,
        ),
    )


def head(drafter: BlockModel, target: Target) -> Signature:
    """Draws each row's draft, given the token before it."""
    return Signature(
        inputs=(
            Port("token_ids", Element.INT32, ("rows",)),
            Port("states", contract.activations(target), ("rows", drafter.width)),
            Port("head_logits", Element.FLOAT, ("rows", drafter.head_tokens or drafter.vocabulary)),
            *contract.draw_ports(drafter.vocabulary),
        ),
        outputs=(
            Port("drawn", Element.INT32, ("rows",)),
            Port("logits", Element.FLOAT, ("rows", drafter.vocabulary)),
            *([Port("confidence", Element.FLOAT, ("rows",))] if drafter.confidence else []),
        ),
    )


def _cached(drafter: BlockModel, cache: Element) -> tuple[tuple[Port, ...], tuple[Port, ...]]:
    """What masked attention takes, under the backbone's names, and the updated caches."""
    kinds = drafter.kinds
    caches = [
        port
        for index, layer in enumerate(drafter.layers)
        for port in contract.cache_ports(index, layer, cache)
    ]
    inputs = (
        *(Port(name, Element.INT32, ("rows",)) for name in ("positions", "sequences", "writes")),
        *(Port(contract.visible(kind), Element.INT32, ("rows", 4)) for kind in kinds),
        *(Port(contract.page_table(kind), Element.INT32, ("tables", "slots")) for kind in kinds),
        *caches,
    )
    return inputs, tuple(replace(port, name=contract.updated(port.name)) for port in caches)
