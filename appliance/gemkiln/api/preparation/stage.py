"""The one admission rule for all work before the queue, whoever asks for it."""

import asyncio
import os
import threading
import traceback
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from typing import TypeVar

from gemkiln.api.preparation.allocator import return_free_memory
from gemkiln.api.preparation.allowance import Allowance
from gemkiln.api.preparation.preparation import LIGHT_BYTES, Preparation
from gemkiln.api.stream import Stream
from gemkiln.chat.prompt.raw import RawPrompt
from gemkiln.errors import BusyError, ClosedError, GemkilnError

Result = TypeVar("Result")
Job = Callable[[Preparation], Result]

# Few, since each thread that runs Python makes the event loop and the scheduler wait for the GIL.
LIGHT_TURNS, HEAVY_TURNS = 2, 2
# So that a short queue does not keep the page from reading a few files at once.
LEAST_ADMITTED = 64
BODY_SHARE, LIGHT_SHARE = 1 / 3, 1 / 16
LIGHT_CHARACTERS, CHARACTERS_PER_VALUE = 50_000, 20


class Stage:
    """`memory` is the plan's bytes for preparing, and `admitted` how many may be here at once.

    Request bodies have a share of their own: they are held while their requests wait for the rest.
    """

    def __init__(self, memory: int, admitted: int) -> None:
        self.planned, for_bodies = memory, int(memory * BODY_SHARE)
        self.bodies = Allowance(for_bodies, LIGHT_BYTES, int(for_bodies * LIGHT_SHARE))
        self._admitted = max(admitted, LEAST_ADMITTED)
        self._work_bytes = memory - for_bodies
        self._begin_in_this_process()

    @property
    def preparing(self) -> int:
        return len(self._preparations)

    @property
    def used(self) -> int:
        return self.bodies.used + self.memory.used

    def run(self, job: Job[Result], given: object) -> Result:
        """On the caller's thread. What the job was `given` decides whether it starts as light."""
        return self._work(job, self._admit(given))

    async def arun(self, job: Job[Result], given: object) -> Result:
        """On a thread of its own, which starts with its first turn. Cancelling ends the work."""
        preparation, outcome = self._admit(given), Future[Result]()

        def work() -> None:
            try:
                outcome.set_result(self._work(job, preparation))
            except BaseException as error:
                outcome.set_exception(error)

        try:
            await asyncio.wait([asyncio.wrap_future(preparation.turn.granted)])
            outcome.set_running_or_notify_cancel()
            threading.Thread(target=work, name="gemkiln preparation").start()
        except BaseException:
            self._leave(preparation)
            raise
        try:
            return await asyncio.wrap_future(outcome)
        except asyncio.CancelledError:
            preparation.cancel(GemkilnError("The request was cancelled."))
            outcome.add_done_callback(_abandon)
            raise

    def close(self) -> None:
        for preparation in list(self._preparations):
            preparation.cancel(ClosedError("This Appliance is closed. Open a new one."))

    def _begin_in_this_process(self) -> None:
        self.memory = Allowance(self._work_bytes, LIGHT_BYTES, int(self._work_bytes * LIGHT_SHARE))
        self._lanes = Allowance(LIGHT_TURNS), Allowance(HEAVY_TURNS)
        self._preparations: set[Preparation] = set()
        self._admitting = threading.Lock()
        self._process = os.getpid()

    def _admit(self, given: object) -> Preparation:
        if os.getpid() != self._process:  # the threads that held turns did not survive fork()
            self._begin_in_this_process()
        is_light = _is_light(given)
        with self._admitting:
            if self.preparing >= self._admitted * (1 + is_light):  # heavy work cannot fill it
                raise BusyError(
                    f"{self.preparing} requests are being prepared. Try again shortly, or allow a "
                    "longer queue."
                )
            preparation = Preparation(self.memory, *self._lanes, is_light=is_light)
            self._preparations.add(preparation)
        return preparation

    def _work(self, job: Job[Result], preparation: Preparation) -> Result:
        try:
            preparation.wait_for(preparation.turn)
            return job(preparation)
        except GemkilnError as error:
            traceback.clear_frames(error.__traceback__)  # they hold what was reserved for
            raise
        finally:
            if preparation.is_heavy:
                return_free_memory()
            self._leave(preparation)

    def _leave(self, preparation: Preparation) -> None:
        preparation.release()
        self._preparations.discard(preparation)


def _is_light(given: object) -> bool:
    """Whether it is a little text, in few values. Finding out takes bounded time."""
    room, pending = LIGHT_CHARACTERS, [given]
    while pending and room >= 0:
        value = pending.pop()
        if isinstance(value, str | bytes | bytearray):
            room -= len(value)
        elif isinstance(value, RawPrompt):
            pending.append(value.content)
        elif isinstance(value, Mapping | list | tuple):
            room -= CHARACTERS_PER_VALUE * len(value)
            if room >= 0:
                pending += value.values() if isinstance(value, Mapping) else value
    return room >= 0


def _abandon(outcome: Future[Result]) -> None:
    if not outcome.exception() and isinstance(stream := outcome.result(), Stream):
        stream.close()
