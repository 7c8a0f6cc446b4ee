"""Which pages of the cache belong to which sequence. No tensors live here."""

from collections.abc import Mapping

from gemkiln.bundle.contract import PAGE_TOKENS
from gemkiln.bundle.model import LayerKind, TextModel

NO_PAGE = -1


def pages_needed(text: TextModel, context: int, longest_chunk: int) -> dict[LayerKind, int]:
    """For one sequence. A window and the chunk after it may each straddle a page edge."""
    whole = -(-context // PAGE_TOKENS)
    sliding = min(whole, (text.window + longest_chunk) // PAGE_TOKENS + 2)
    return {kind: sliding if kind == "sliding" else whole for kind in text.kinds}


class PagePool:
    """Layers of one kind share their page numbers. Freed pages are reused first, since memory
    that was never touched costs nothing.
    """

    def __init__(self, sizes: Mapping[LayerKind, int]) -> None:
        self.free = {kind: list(reversed(range(size))) for kind, size in sizes.items()}


class PageTable:
    """One sequence's pages: entry i holds the positions from i * PAGE_TOKENS on."""

    def __init__(self, pool: PagePool, window: int) -> None:
        self._pool = pool
        self._window = window
        self.pages: dict[LayerKind, list[int]] = {kind: [] for kind in pool.free}

    def prepare(self, start: int, end: int) -> None:
        """Frees what no row from `start` on can see, and takes pages for positions up to `end`."""
        if "sliding" in self.pages:
            self._release("sliding", max(0, start - self._window + 1) // PAGE_TOKENS)
        for kind, pages in self.pages.items():
            while len(pages) * PAGE_TOKENS < end:
                pages.append(self._pool.free[kind].pop())

    def release(self) -> None:
        for kind, pages in self.pages.items():
            self._release(kind, len(pages))

    def _release(self, kind: LayerKind, count: int) -> None:
        pages = self.pages[kind]
        for index in reversed(range(count)):
            if pages[index] == NO_PAGE:
                break
            self._pool.free[kind].append(pages[index])
            pages[index] = NO_PAGE
