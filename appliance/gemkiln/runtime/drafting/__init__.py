"""Speculative decoding: a drafter guesses ahead, and the target checks all guesses in one run."""

from typing import Any

from gemkiln.bundle.folder import Bundle
from gemkiln.runtime.cache import Cache
from gemkiln.runtime.drafting.assistant import AssistantDrafter
from gemkiln.runtime.drafting.drafter import Drafter

DRAFTERS = {"gemma4_assistant": AssistantDrafter}


def open_drafter(bundle: Bundle, cache: Cache, threads: int, run_options: Any) -> Drafter | None:
    entry = bundle.manifest.drafter
    return DRAFTERS[entry.architecture](bundle, cache, threads, run_options) if entry else None
