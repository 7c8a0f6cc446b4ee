"""Speculative decoding: a drafter guesses ahead, and the target checks all guesses in one run."""

from gemkiln.backends.engine import Engine
from gemkiln.backends.tensors import Tensors
from gemkiln.bundle.contract import Element
from gemkiln.bundle.folder import Bundle
from gemkiln.runner.drafters.assistant import AssistantDrafter
from gemkiln.runner.drafters.blocks import BlockDrafter
from gemkiln.runner.drafters.drafter import Drafter
from gemkiln.runner.next_token_head import NextTokenHead


def open_drafter(
    bundle: Bundle,
    engine: Engine,
    shared: Tensors,
    cache: Element,
    pages: dict[str, int],
    head: NextTokenHead,
) -> Drafter | None:
    """`shared` has the target's table, and its cache, whose type is `cache`."""
    if bundle.blocks:
        return BlockDrafter(bundle, engine, shared, cache, pages, head)
    return AssistantDrafter(bundle, engine, shared, cache) if bundle.manifest.drafter else None
