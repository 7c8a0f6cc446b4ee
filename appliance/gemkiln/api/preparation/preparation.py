"""One request's way through the stage: its turns, its memory and its cancellation."""

import time
from collections.abc import Callable
from concurrent.futures import CancelledError
from contextlib import suppress
from typing import TypeVar

from rich.filesize import decimal

from gemkiln.api.preparation.allowance import Allowance, Claim
from gemkiln.errors import GemkilnError, RequestError
from gemkiln.media.work import Work

Result = TypeVar("Result")

# Work that takes no more memory than this is light: some 50,000 characters of text.
LIGHT_BYTES = 8_000_000
# How long a turn lasts while others wait, unless a library's call takes longer.
TURN_SECONDS = 0.05


class Preparation(Work):
    """It runs only while it has a turn, and never waits for memory while it holds any."""

    def __init__(self, memory: Allowance, light: Allowance, heavy: Allowance, *, is_light: bool):
        super().__init__(memory.largest)
        self._memory, self._heavy = memory, heavy
        self._lane = light if is_light else heavy
        self._reserved: Claim | None = None
        self._kept, self._turn_ends = 0, 0.0
        self._ended_by: GemkilnError | None = None
        self.turn = self._lane.claim(1)

    @property
    def is_heavy(self) -> bool:
        return self._lane is self._heavy

    def reserve(self, memory: int, what: str, kept: int = 0) -> None:
        if memory > self.most_memory:
            raise RequestError(
                f"Preparing {what} would take {decimal(memory)} of memory, and the plan has "
                f"{decimal(self.most_memory)} for that. Send less, scale it down, or start with "
                "more memory.",
                code="request_too_large",
            )
        self.release()
        self._kept, self._reserved = kept, self._memory.claim(memory)
        self.wait_for(self._reserved)
        if memory > LIGHT_BYTES:
            self._lane = self._heavy
        self._take_turn()

    def pause(self) -> None:
        self.check()
        if self._lane.waiting and time.monotonic() >= self._turn_ends:
            self.turn.release()
            self._take_turn()

    def check(self) -> None:
        if self._ended_by:
            raise self._ended_by

    def cancel(self, error: GemkilnError) -> None:
        """From any thread. The work raises `error` at its next check, or at once if it waits."""
        self._ended_by = error
        for claim in (self.turn, self._reserved):
            if claim:
                claim.granted.cancel()

    def wait_for(self, claim: Claim) -> None:
        self.check()
        with suppress(CancelledError):
            claim.granted.result()
        self._turn_ends = time.monotonic() + TURN_SECONDS
        self.check()

    def hand_over(self, submit: Callable[[Callable[[], None] | None], Result]) -> Result:
        """`submit` gets what frees the memory that the request keeps. The rest is freed now."""
        if claim := self._reserved:
            claim.shrink(self._kept)
        submitted = submit(claim.release if claim else None)
        self._reserved = None
        return submitted

    def _take_turn(self) -> None:
        self.turn = self._lane.claim(1)
        self.wait_for(self.turn)

    def release(self) -> None:
        self.turn.release()
        if self._reserved:
            self._reserved.release()
