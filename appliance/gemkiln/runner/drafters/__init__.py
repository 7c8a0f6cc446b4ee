"""Speculative decoding: a drafter guesses ahead, and the target checks all guesses in one run."""

from gemkiln.backends.engine import Engine
from gemkiln.backends.tensors import Tensors
from gemkiln.bundle.contract import Element
from gemkiln.bundle.folder import Bundle
from gemkiln.runner.drafters.assistant import AssistantDrafter
from gemkiln.runner.drafters.drafter import Drafter

DRAFTERS = {"gemma4_assistant": AssistantDrafter}


def open_drafter(bundle: Bundle, engine: Engine, shared: Tensors, cache: Element) -> Drafter | None:
    """`shared` has the target's table, and its cache, whose type is `cache`."""
    entry = bundle.manifest.drafter
    return DRAFTERS[entry.architecture](bundle, engine, shared, cache) if entry else None
