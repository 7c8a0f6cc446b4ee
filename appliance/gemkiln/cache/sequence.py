"""All that one sequence holds on the device. The scheduler knows the cache by this alone."""

from collections.abc import Mapping
from typing import Protocol, Self


class StatePart(Protocol):
    """What a sequence holds in one kind of page: some layers' keys, or a recurrent state.

    A run may write only what `reserve` has made room for, and must leave the committed state as it
    was until `commit`, because a failed batch is run again.
    """

    # The page numbers that the graphs are given.
    pages: list[int]

    def reserve(self, start: int, end: int) -> None:
        """Takes pages for writing the positions from `start` to `end`, or raises PoolFullError."""

    def commit(self, length: int) -> None:
        """The first `length` positions are there to stay."""

    def roll_back(self, length: int, committed: int) -> None:
        """Forgets the positions from `length` on."""

    def resume_point(self, length: int) -> int:
        """The greatest length up to `length` at which it can be forked, or 0."""

    def fork(self, length: int, *, running: bool) -> Self:
        """Shares what the first `length` positions need. It takes no page, and so cannot fail."""

    def release(self) -> None: ...

    @property
    def size(self) -> int:
        """The pages that it holds, shared or not."""

    def growth(self, end: int, step: int) -> int:
        """The most further pages that it needs to reach `end`, `step` positions at a time."""


class SequenceState:
    """One part for each kind of page in the pool. They are all at the same `length`."""

    def __init__(self, parts: Mapping[str, StatePart], length: int = 0) -> None:
        self.parts, self.length = parts, length

    def pages(self, kind: str) -> list[int]:
        return self.parts[kind].pages

    def reserve(self, end: int) -> None:
        if end > self.length:
            for part in self.parts.values():
                part.reserve(self.length, end)

    def commit(self, length: int) -> None:
        for part in self.parts.values():
            part.commit(length)
        self.length = length

    def roll_back(self, length: int) -> None:
        """To the committed length, which drops rejected drafts, or to a resume point before it."""
        for part in self.parts.values():
            part.roll_back(length, self.length)
        self.length = length

    def resume_point(self, length: int) -> int:
        """The greatest length up to `length` at which all parts can be forked."""
        while (least := min(part.resume_point(length) for part in self.parts.values())) < length:
            length = least
        return length

    def fork(self, length: int, *, running: bool) -> "SequenceState":
        """At a resume point. A fork that is not `running` is only remembered, and never written."""
        parts = {kind: part.fork(length, running=running) for kind, part in self.parts.items()}
        return SequenceState(parts, length)

    def release(self) -> None:
        for part in self.parts.values():
            part.release()

    @property
    def size(self) -> dict[str, int]:
        return {kind: part.size for kind, part in self.parts.items()}

    def growth(self, end: int, step: int) -> dict[str, int]:
        return {kind: part.growth(end, step) for kind, part in self.parts.items()}
