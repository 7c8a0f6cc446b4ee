"""A quantity, such as bytes of memory, that threads and coroutines wait for and give back."""

import threading
from concurrent.futures import Future
from dataclasses import dataclass, field


@dataclass(eq=False)
class Claim:
    """Whoever made it must release it, whether or not it was granted."""

    allowance: "Allowance"
    size: int
    # Claims are granted in the order of their ranks.
    rank: int
    granted: Future[None] = field(default_factory=Future)

    def shrink(self, size: int) -> None:
        self.allowance.shrink(self, size)

    def release(self) -> None:
        self.allowance.shrink(self, 0)


class Allowance:
    """Weighted fair queueing: a claim ranks by its size plus all that was granted before it came.

    So a smaller claim overtakes a larger one, but not for ever. Claims of up to `small` also have
    `spare` to themselves, and need not wait for large ones at all.
    """

    def __init__(self, capacity: int, small: int = 0, spare: int = 0) -> None:
        self.capacity, self.largest = capacity, capacity - spare
        self.used = 0
        self._small, self._spare = min(small, spare), spare
        self._ever_granted = self._spare_used = 0
        self._waiting: list[Claim] = []
        # Each granted claim, and whether it came out of the spare.
        self._held: dict[Claim, bool] = {}
        # Re-entrant, since the garbage collector may end a request on any thread at any time.
        self._lock = threading.RLock()

    @property
    def waiting(self) -> int:
        return len(self._waiting)

    def claim(self, size: int) -> Claim:
        """Of at most `largest`."""
        with self._lock:
            self._waiting.append(claim := Claim(self, size, self._ever_granted + size))
            self._grant()
        return claim

    def shrink(self, claim: Claim, size: int) -> None:
        with self._lock:
            if claim in self._waiting:
                self._waiting.remove(claim)
            elif claim in self._held:
                freed, claim.size = max(claim.size - size, 0), min(claim.size, size)
                self.used -= freed
                self._spare_used -= freed * self._held[claim]
                if not size:
                    del self._held[claim]
            self._grant()

    def _grant(self) -> None:
        while self._waiting:
            claim = min(self._waiting, key=lambda claim: claim.rank)
            from_spare = self.used - self._spare_used + claim.size > self.largest
            if from_spare:
                room = min(self._small, self._spare - self._spare_used)
                if not (small := [claim for claim in self._waiting if claim.size <= room]):
                    return
                claim = small[0]
            self._waiting.remove(claim)
            if claim.granted.set_running_or_notify_cancel():
                self._held[claim] = from_spare
                self.used += claim.size
                self._spare_used += claim.size * from_spare
                self._ever_granted += claim.size
                claim.granted.set_result(None)
