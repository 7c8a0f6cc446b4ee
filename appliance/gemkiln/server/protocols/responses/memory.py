"""Recent responses, for `previous_response_id` and item references. Nothing goes to disk."""

import json
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

from cachetools import TTLCache

from gemkiln.server.protocols.protocol import Json

MOST_CHARACTERS = 64_000_000
KEPT_SECONDS = 3600
# What Python's objects take for each JSON value, beside its text.
VALUE_OVERHEAD = 100


@dataclass(frozen=True)
class Items:
    """Part of a conversation, with its size as JSON and the number of values in it."""

    items: list[Json]
    characters: int
    values: int

    @classmethod
    def of(cls, items: list[Json]) -> Self:
        return cls(items, len(json.dumps(items, ensure_ascii=False)), _count_values(items))

    @classmethod
    def joined(cls, parts: Sequence["Items"]) -> Self:
        items = [item for part in parts for item in part.items]
        return cls(items, sum(p.characters for p in parts), sum(p.values for p in parts))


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
    return kept.characters + VALUE_OVERHEAD * kept.values


def _count_values(value: Any) -> int:
    if isinstance(value, dict):
        value = list(value.values())
    return 1 + (sum(map(_count_values, value)) if isinstance(value, list) else 0)
