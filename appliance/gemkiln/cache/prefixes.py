"""Remembers the pages of encoded prompts, for later ones that begin the same way."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from gemkiln.bundle.contract import PAGE_TOKENS
from gemkiln.cache.pages import CopyPage, PagePool, PageTable

# A lookup compares a prompt with each of them.
MOST_PREFIXES = 128

# One for each position: a token's id, or for a soft token its picture's fingerprint. Two prompts
# that part in a picture therefore part at its beginning.
Keys = NDArray[np.int64]


@dataclass(frozen=True, eq=False)
class Prefix:
    keys: Keys
    table: PageTable


@dataclass(frozen=True)
class Match:
    """`table` holds `cached` positions. `common` is more where sliding pages had been freed."""

    table: PageTable
    cached: int
    common: int


class PrefixCache:
    """It lives in the pages that running requests leave, and the least recently used goes first."""

    def __init__(self, pool: PagePool, window: int, copy: CopyPage) -> None:
        self._pool = pool
        self._window = window
        self._copy = copy
        self._prefixes: list[Prefix] = []
        pool.reclaim = self._evict

    def match(self, keys: Keys) -> Match:
        lengths = {prefix: _common_length(prefix.keys, keys) for prefix in self._prefixes}
        usable = {p: length for p, length in lengths.items() if length and p.table.reaches(length)}
        common = max(lengths.values(), default=0)
        if not usable:
            return Match(PageTable(self._pool, self._window), 0, common)
        # Of equals, the one that holds least else, and so deserves most to stay.
        best = max(usable, key=lambda prefix: (usable[prefix], -len(prefix.keys)))
        # A system turn is as much in use as the conversations that begin with it.
        self._prefixes.sort(key=lambda p: (p is best or lengths[p] == len(p.keys), p is best))
        table = best.table.prefix(usable[best])
        if usable[best] % PAGE_TOKENS:
            table.own_last_pages(self._copy)
        return Match(table, usable[best], common)

    def remember(self, keys: Keys, table: PageTable) -> None:
        if not len(keys) or any(np.array_equal(prefix.keys, keys) for prefix in self._prefixes):
            return
        self._prefixes.append(Prefix(keys.copy(), table.prefix(len(keys))))
        if len(self._prefixes) > MOST_PREFIXES:
            self._evict()

    def _evict(self) -> bool:
        if not self._prefixes:
            return False
        self._prefixes.pop(0).table.release()
        return True


def _common_length(one: Keys, other: Keys) -> int:
    length = min(len(one), len(other))
    differing = one[:length] != other[:length]
    return int(differing.argmax()) if differing.any() else length
