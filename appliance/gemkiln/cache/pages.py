"""Which pages of the cache belong to which sequences. No tensors live here."""

from collections.abc import Callable, Mapping

from gemkiln.bundle.contract import NO_PAGE, PAGE_TOKENS
from gemkiln.bundle.model import LayerKind, TextModel

# Sliding layers hold this much beyond the window, so that a remembered prompt also serves one that
# parts from it a little earlier, such as at another question about the same text.
REWIND_TOKENS = 128
# Windows that stay remembered beside each running request: its system turn's, and its prompt's.
WINDOWS_PER_SLOT = 2

CopyPage = Callable[[LayerKind, int, int], None]


def pages_needed(
    text: TextModel, context: int, longest_chunk: int, slots: int
) -> dict[LayerKind, int]:
    """Enough for every slot to fill the context, so that no request waits on another for a page."""

    def spanning(tokens: int) -> int:  # a run may straddle a page edge at each end
        return min(-(-context // PAGE_TOKENS), tokens // PAGE_TOKENS + 2)

    window = text.window + REWIND_TOKENS
    sliding = spanning(window + longest_chunk) + WINDOWS_PER_SLOT * spanning(window)
    # The one more is the original of a page that is being copied.
    return {
        kind: slots * (sliding if kind == "sliding" else spanning(context)) + 1
        for kind in text.kinds
    }


class PagePool:
    """Layers of one kind share their page numbers. Freed pages are reused first, since memory
    that was never touched costs nothing.
    """

    def __init__(self, sizes: Mapping[LayerKind, int]) -> None:
        self.free = {kind: list(reversed(range(size))) for kind, size in sizes.items()}
        self._holders = {kind: [0] * size for kind, size in sizes.items()}
        # Lets go of something that is only remembered, or returns false.
        self.reclaim: Callable[[], bool] = lambda: False

    def take(self, kind: LayerKind) -> int:
        while not self.free[kind]:
            if not self.reclaim():
                raise MemoryError(f"the cache has no free {kind} page")
        return self.share(kind, self.free[kind].pop())

    def share(self, kind: LayerKind, page: int) -> int:
        self._holders[kind][page] += 1
        return page

    def give_back(self, kind: LayerKind, page: int) -> None:
        self._holders[kind][page] -= 1
        if not self._holders[kind][page]:
            self.free[kind].append(page)


class PageTable:
    """One sequence's pages: entry i holds the positions from i * PAGE_TOKENS on."""

    def __init__(self, pool: PagePool, window: int) -> None:
        self._pool = pool
        self._window = window
        self.pages: dict[LayerKind, list[int]] = {kind: [] for kind in pool.free}

    def prepare(self, start: int, end: int) -> None:
        """Frees what lies too far behind `start`, and takes pages for positions up to `end`."""
        for kind, pages in self.pages.items():
            self._release(kind, self._first_page(kind, start - REWIND_TOKENS))
            while len(pages) * PAGE_TOKENS < end:
                pages.append(self._pool.take(kind))

    def reaches(self, length: int) -> bool:
        """Whether it still holds all that the row at `length` sees."""
        seen = (pages[self._first_page(kind, length) :][:1] for kind, pages in self.pages.items())
        return [NO_PAGE] not in seen

    def prefix(self, length: int) -> "PageTable":
        """A table that shares the pages of the first `length` positions."""
        shared = PageTable(self._pool, self._window)
        for kind, pages in self.pages.items():
            first = self._first_page(kind, length - REWIND_TOKENS)
            shared.pages[kind] = [
                NO_PAGE if index < first or page == NO_PAGE else self._pool.share(kind, page)
                for index, page in enumerate(pages[: -(-length // PAGE_TOKENS)])
            ]
        return shared

    def own_last_pages(self, copy: CopyPage) -> None:
        """For a prefix that ends inside a page, whose rest is another sequence's."""
        for kind, pages in self.pages.items():
            original, pages[-1] = pages[-1], self._pool.take(kind)
            copy(kind, original, pages[-1])
            self._pool.give_back(kind, original)

    def release(self) -> None:
        for kind, pages in self.pages.items():
            self._release(kind, len(pages))

    def _first_page(self, kind: LayerKind, position: int) -> int:
        return max(0, position - self._window + 1) // PAGE_TOKENS if kind == "sliding" else 0

    def _release(self, kind: LayerKind, count: int) -> None:
        pages = self.pages[kind]
        for index in reversed(range(count)):
            if pages[index] == NO_PAGE:
                break
            self._pool.give_back(kind, pages[index])
            pages[index] = NO_PAGE
