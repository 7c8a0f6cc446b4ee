"""The tokens of recent turns, since a conversation sends all of its earlier ones again."""

import hashlib
import threading
from array import array

from cachetools import LRUCache

# Four conversations that fill the longest context, in 4 MB.
KEPT_TOKENS = 1 << 20
# A shorter text is tokenised about as soon as it is found, and its entry would outweigh its ids.
LEAST_TOKENS = 64


class RecentTexts:
    """Any thread may use it. It holds each text's hash, and not the text."""

    def __init__(self) -> None:
        self._ids: LRUCache[bytes, array[int]] = LRUCache(KEPT_TOKENS, getsizeof=len)
        self._lock = threading.Lock()

    def find(self, text: str) -> "array[int] | None":
        key = _key(text)
        with self._lock:
            return self._ids.get(key)

    def keep(self, text: str, ids: "array[int]") -> None:
        if LEAST_TOKENS <= len(ids) <= KEPT_TOKENS:
            key = _key(text)
            with self._lock:
                self._ids[key] = ids


def _key(text: str) -> bytes:
    return hashlib.sha256(text.encode()).digest()
