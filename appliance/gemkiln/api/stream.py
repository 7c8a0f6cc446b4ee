"""The caller's end of a request, for threads and for asyncio."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from contextlib import suppress
from queue import Empty
from typing import Self, TypeVar, cast

from gemkiln.errors import GemkilnError
from gemkiln.events import Event
from gemkiln.scheduler.scheduler import Job, Scheduler

Result = TypeVar("Result")


class Stream(Iterator[Event], AsyncIterator[Event]):
    """A request's events, read with `for` or `async for`.

    Any thread may close the stream, which ends the request's work and the iteration. So does the
    end of a `with` or `async with` block, and cancelling the task that waits for an event.
    """

    def __init__(self, scheduler: Scheduler, job: Job, owner: object) -> None:
        self._scheduler = scheduler
        self._job = job
        self._owner = owner  # kept from being collected, and so closed, while this is in use

    def __next__(self) -> Event:
        try:
            self._scheduler.check_process()
            if event := self._checked(None if self._job.cancelled else self._job.events.get()):
                return event
            raise StopIteration
        except BaseException:  # Ctrl-C too
            self.close()
            raise

    async def __anext__(self) -> Event:
        try:
            self._scheduler.check_process()
            if event := self._checked(None if self._job.cancelled else await self._arrival()):
                return event
            raise StopAsyncIteration
        except BaseException:  # cancellation too
            self.close()
            raise

    def close(self) -> None:
        if not self._job.cancelled:
            self._scheduler.cancel(self._job)

    async def aclose(self) -> None:
        self.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        self.close()

    def __del__(self) -> None:
        self.close()

    def _checked(self, item: object) -> Event | None:
        if self._job.cancelled:
            return None
        if isinstance(item, GemkilnError):
            raise item
        return cast(Event | None, item)

    async def _arrival(self) -> object:
        loop, arrived = asyncio.get_running_loop(), asyncio.Event()

        def wake() -> None:
            with suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(arrived.set)

        self._job.on_events = wake
        try:
            while True:
                with suppress(Empty):
                    return self._job.events.get_nowait()
                await arrived.wait()
                arrived.clear()
        finally:
            self._job.on_events = None


def result_of(stream: Stream, kind: type[Result]) -> Result:
    with stream:
        return next(event for event in stream if isinstance(event, kind))


async def awaited_result(stream: Stream, kind: type[Result]) -> Result:
    async with stream:
        return await anext(event async for event in stream if isinstance(event, kind))
