"""A sequence's recurrent state, which cannot be cut short as keys can.

A page holds the state at some position, and a log of the rows that came after it. A run reads one
page and writes another, so a run that fails changes nothing. The next run replays as much of the
log as was committed, so a rejected draft is dropped by not replaying it.
"""

from typing import Self

from gemkiln.bundle.contract import LOGGED_ROWS, NO_PAGE, RECURRENT, Passage
from gemkiln.cache.pool import PagePool

# A running sequence has one page to read and one to write.
RUNNING_PAGES = 2


class RecurrentState:
    def __init__(self, pool: PagePool, *, running: bool = True) -> None:
        self._pool, self._running = pool, running
        # The committed page, and then the one that is being written. Either may be NO_PAGE.
        self.pages = [NO_PAGE, NO_PAGE]
        # The position at which each of those pages' logs begins.
        self._log_start = self._next_log_start = 0

    def passage(self, start: int, first_row: int, rows: int, *, is_round: bool) -> Passage:
        """A round logs only its own rows, which keeps the next replay short. A prompt fills the
        log, because the next turn's prompt parts from it a few tokens before its end.
        """
        kept = start - self._log_start
        logged = rows if is_round else min(kept + rows, LOGGED_ROWS)
        self._next_log_start = start + rows - logged
        return Passage(self.pages[0], kept, self.pages[1], logged, first_row, rows)

    def reserve(self, start: int, end: int) -> None:
        if self.pages[1] == NO_PAGE:
            self.pages[1] = self._pool.take(RECURRENT)

    def commit(self, length: int) -> None:
        self._give_back(0)
        self.pages.reverse()
        self._log_start = self._next_log_start

    def roll_back(self, length: int, committed: int) -> None:
        self._give_back(1)

    def resume_point(self, length: int) -> int:
        return length if length >= self._log_start else 0

    def fork(self, length: int, *, running: bool) -> Self:
        fork = type(self)(self._pool, running=running)
        if length:
            fork.pages[0] = self._pool.share(RECURRENT, self.pages[0], running=running)
            fork._log_start = self._log_start
        return fork

    def release(self) -> None:
        self._give_back(0)
        self._give_back(1)

    @property
    def size(self) -> int:
        return sum(page != NO_PAGE for page in self.pages)

    def growth(self, end: int, step: int) -> int:
        users = self._pool.users[RECURRENT]
        return RUNNING_PAGES - sum(page != NO_PAGE and users[page] == 1 for page in self.pages)

    def _give_back(self, index: int) -> None:
        if self.pages[index] != NO_PAGE:
            self._pool.give_back(RECURRENT, self.pages[index], running=self._running)
            self.pages[index] = NO_PAGE
