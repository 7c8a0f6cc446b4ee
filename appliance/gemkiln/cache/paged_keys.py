"""A sequence's keys and values in one kind of page."""

from collections.abc import Mapping
from typing import Self

from gemkiln.bundle.contract import NO_PAGE, PAGE_TOKENS, RECURRENT
from gemkiln.bundle.model import TextModel
from gemkiln.cache.pool import PagePool
from gemkiln.cache.recurrent import RecurrentState
from gemkiln.cache.sequence import SequenceState

# Sliding layers hold this much beyond the window, so that a remembered prompt also serves one that
# parts from it a little earlier, such as at another question about the same text.
REWIND_TOKENS = 128

# For each kind of page, how many positions its layers see, or None if they see all.
Windows = Mapping[str, int | None]


def windows_of(text: TextModel) -> Windows:
    return {kind: text.window if kind == "sliding" else None for kind in text.kinds}


def empty_sequence(pool: PagePool, windows: Windows) -> SequenceState:
    keys = {kind: PagedKeys(pool, kind, window) for kind, window in windows.items()}
    recurrent = {RECURRENT: RecurrentState(pool)} if RECURRENT in pool.sizes else {}
    return SequenceState({**keys, **recurrent})


def most_pages(window: int | None, length: int, step: int = 0) -> int:
    """That a sequence of up to `length` holds while it writes `step` positions."""
    whole = _pages_for(length)
    if window is None:
        return whole
    # The positions may straddle a page's edge at each end.
    return min(whole, (window + REWIND_TOKENS + step) // PAGE_TOKENS + 2)


class PagedKeys:
    """Entry i of `pages` holds the positions from i * PAGE_TOKENS on, or is NO_PAGE once they have
    left the window.
    """

    def __init__(
        self, pool: PagePool, kind: str, window: int | None, *, running: bool = True
    ) -> None:
        self._pool, self._kind, self._window, self._running = pool, kind, window, running
        self.pages: list[int] = []
        self._first_held = 0
        # Whether the rest of the last page may be another sequence's.
        self._borrowed = False

    def reserve(self, start: int, end: int) -> None:
        pool, kind, pages = self._pool, self._kind, self.pages
        if self._borrowed and pool.holders[kind][pages[-1]] > 1:
            original, pages[-1] = pages[-1], pool.take(kind)
            try:
                pool.copy(kind, original, pages[-1])
            finally:
                self._give_back(original)
        self._borrowed = False
        while len(pages) * PAGE_TOKENS < end:
            pages.append(pool.take(kind))

    def commit(self, length: int) -> None:
        self._release_before(self._first_seen(length - REWIND_TOKENS))

    def roll_back(self, length: int, committed: int) -> None:
        while len(self.pages) > _pages_for(length):
            self._give_back(self.pages.pop())
        if length < committed:  # a fork may hold the positions that will be written again
            self._borrowed = length % PAGE_TOKENS > 0

    def resume_point(self, length: int) -> int:
        return length if self._first_seen(length) >= self._first_held else 0

    def fork(self, length: int, *, running: bool) -> Self:
        fork = type(self)(self._pool, self._kind, self._window, running=running)
        first = max(self._first_held, self._first_seen(length - REWIND_TOKENS))
        shared = self.pages[first : _pages_for(length)]
        fork.pages = [NO_PAGE] * first
        fork.pages += (self._pool.share(self._kind, page, running=running) for page in shared)
        fork._first_held, fork._borrowed = first, length % PAGE_TOKENS > 0
        return fork

    def release(self) -> None:
        self._release_before(len(self.pages))

    @property
    def size(self) -> int:
        return len(self.pages) - self._first_held

    def growth(self, end: int, step: int) -> int:
        new = max(0, _pages_for(end) - len(self.pages)) + self._borrowed
        if self._window is None:
            return new
        # The pages that no other running sequence uses are recycled as the window moves on.
        users = self._pool.users[self._kind]
        own = sum(users[page] == 1 for page in self.pages[self._first_held :])
        return min(new, max(0, most_pages(self._window, end, step) - own) + self._borrowed)

    def _first_seen(self, position: int) -> int:
        """The index of the first page that the row at `position` sees."""
        return max(0, position - self._window + 1) // PAGE_TOKENS if self._window else 0

    def _release_before(self, count: int) -> None:
        for index in reversed(range(self._first_held, count)):
            self._give_back(self.pages[index])
            self.pages[index] = NO_PAGE
        self._first_held = max(self._first_held, count)

    def _give_back(self, page: int) -> None:
        self._pool.give_back(self._kind, page, running=self._running)


def _pages_for(length: int) -> int:
    return -(-length // PAGE_TOKENS)
