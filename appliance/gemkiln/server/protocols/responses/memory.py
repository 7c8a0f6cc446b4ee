"""Recent responses, for `previous_response_id` and item references. Nothing goes to disk."""

import threading
from dataclasses import dataclass

from cachetools import TTLCache

from gemkiln.server.protocols.protocol import Json

MOST_CHARACTERS = 64_000_000
KEPT_SECONDS = 3600
# What Python's objects take beside an item's text.
ITEM_OVERHEAD = 500


@dataclass(frozen=True)
class Items:
    """Part of a conversation, with its size as JSON."""

    items: list[Json]
    characters: int


class Memory:
    """The least recently used go first. Any thread may call it."""

    def __init__(self) -> None:
        self._kept: TTLCache[str, Items] = TTLCache(MOST_CHARACTERS, KEPT_SECONDS, getsizeof=_size)
        self._lock = threading.Lock()

    def keep(self, key: str, kept: Items) -> bool:
        """False if it is too large."""
        with self._lock:
            if fits := _size(kept) <= self._kept.maxsize:
                self._kept[key] = kept
        return fits

    def recall(self, key: str) -> Items | None:
        with self._lock:
            return self._kept.get(key)


def _size(kept: Items) -> int:
    return kept.characters + ITEM_OVERHEAD * len(kept.items)
