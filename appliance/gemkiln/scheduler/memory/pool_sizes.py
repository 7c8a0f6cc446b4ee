"""How many pages of each kind the pool gets for some memory."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import pairwise

from gemkiln.bundle.contract import RECURRENT
from gemkiln.cache.paged_keys import Windows, most_pages
from gemkiln.cache.recurrent import RUNNING_PAGES

Pages = dict[str, int]

# What a request is taken to hold, on average, when slots are counted.
USUAL_TOKENS = 8192
# Of a recurrent state, for each slot. A turn leaves one after its prompt and one after its reply.
MOST_SNAPSHOTS = 6


@dataclass(frozen=True)
class PoolSizes:
    """`step` is the most positions that a request writes in one batch."""

    windows: Windows
    page_bytes: Mapping[str, int]
    context: int
    slots: int
    step: int

    @property
    def least(self) -> Pages:
        """One request can fill the context. The one page more is for copying a shared page."""
        return {
            kind: most_pages(window, self.context, self.step) + 1
            for kind, window in self.windows.items()
        } | self._recurrent(RUNNING_PAGES + 1)

    @property
    def usual(self) -> Pages:
        """Each slot has USUAL_TOKENS, and a remembered window beside its own."""
        pages, tokens = self.least, min(USUAL_TOKENS, self.context)
        for kind, window in self.windows.items():
            if window is None:
                pages[kind] = max(pages[kind], self.slots * most_pages(None, tokens) + 1)
            else:
                pages[kind] += (2 * self.slots - 1) * most_pages(window, self.context)
        return pages | self._recurrent(self.slots * (RUNNING_PAGES + 1) + 2)

    @property
    def fullest(self) -> Pages:
        """Every slot can fill the context, and has two remembered windows."""
        pages = {}
        for kind, window in self.windows.items():
            remembered = 0 if window is None else 2 * most_pages(window, self.context)
            pages[kind] = (
                self.slots * (most_pages(window, self.context, self.step) + remembered) + 1
            )
        return pages | self._recurrent(self.slots * (RUNNING_PAGES + MOST_SNAPSHOTS))

    @property
    def usual_bytes(self) -> int:
        return self.bytes_of(self.usual)

    def bytes_of(self, pages: Pages) -> int:
        return sum(count * self.page_bytes[kind] for kind, count in pages.items())

    def within(self, room: int) -> Pages:
        """From the least by way of the usual to the fullest, as far as `room` goes."""
        for lower, upper in pairwise([self.least, self.usual, self.fullest]):
            low, high = self.bytes_of(lower), self.bytes_of(upper)
            if room <= low:
                return lower
            if room < high:
                return {
                    k: n + (upper[k] - n) * (room - low) // (high - low) for k, n in lower.items()
                }
        return self.fullest

    def _recurrent(self, pages: int) -> Pages:
        """A recurrent state has one size, however long its sequence."""
        return {RECURRENT: pages} if RECURRENT in self.page_bytes else {}
