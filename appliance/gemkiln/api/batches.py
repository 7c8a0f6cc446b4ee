"""Runs a batch of requests a few at a time, so that it fills the slots but not the queue."""

import copy
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from typing import Protocol

from gemkiln.errors import BusyError, GemkilnError
from gemkiln.events import Event, Reply

# More than one, so that slots stay busy while the oldest reply is awaited.
OPEN_PER_SLOT = 3
BUSY_WAIT_SECONDS = 0.05


class Events(Protocol):
    """A `Stream`, or the events of a request to a server."""

    def __iter__(self) -> Iterator[Event]: ...

    def close(self) -> None: ...


def replies_in_order(
    starts: Iterable[Callable[[], Events]], slots: int
) -> Generator[Reply | GemkilnError]:
    opened: deque[Events | GemkilnError] = deque()
    try:
        for start in starts:
            while len(opened) >= OPEN_PER_SLOT * slots or (stream := _try(start)) is None:
                if opened:
                    yield _outcome(opened.popleft())
                else:
                    time.sleep(BUSY_WAIT_SECONDS)  # other callers fill the queue
            opened.append(stream)
        while opened:
            yield _outcome(opened.popleft())
    finally:
        for unfinished in opened:
            if not isinstance(unfinished, GemkilnError):
                unfinished.close()


def _try(start: Callable[[], Events]) -> Events | GemkilnError | None:
    try:
        return start()
    except GemkilnError as error:
        return None if isinstance(error, BusyError) else _bare(error)


def _outcome(stream: Events | GemkilnError) -> Reply | GemkilnError:
    if isinstance(stream, GemkilnError):
        return stream
    try:
        with closing(stream):
            return next(event for event in stream if isinstance(event, Reply))
    except GemkilnError as error:
        return _bare(error)


def _bare(error: GemkilnError) -> GemkilnError:
    """Without its traceback and cause, which hold the request's pictures."""
    return copy.copy(error)
