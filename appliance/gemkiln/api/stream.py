"""The caller's end of a request."""

from collections.abc import Iterator
from typing import TypeVar, cast

from gemkiln.errors import GemkilnError
from gemkiln.events import Event
from gemkiln.scheduler.scheduler import Job, Scheduler

Result = TypeVar("Result")


class Stream(Iterator[Event]):
    """A request's events. Any thread may close it, which ends its work and its iteration."""

    def __init__(self, scheduler: Scheduler, job: Job, owner: object) -> None:
        self._scheduler = scheduler
        self._job = job
        self._owner = owner  # kept from being collected, and so closed, while this is in use

    def __next__(self) -> Event:
        try:
            event = None if self._job.cancelled else self._job.events.get()
            if event is None or self._job.cancelled:
                raise StopIteration
            if isinstance(event, GemkilnError):
                raise event
        except BaseException:  # Ctrl-C too
            self.close()
            raise
        return cast(Event, event)

    def close(self) -> None:
        if not self._job.cancelled:
            self._scheduler.cancel(self._job)

    def __del__(self) -> None:
        self.close()


def result_of(stream: Stream, kind: type[Result]) -> Result:
    try:
        return next(event for event in stream if isinstance(event, kind))
    finally:
        stream.close()
