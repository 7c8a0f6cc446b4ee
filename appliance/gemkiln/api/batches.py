"""Runs a batch of requests a few at a time, so that it fills the slots but not the queue."""

import copy
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable

from gemkiln.api.stream import Stream, result_of
from gemkiln.errors import BusyError, GemkilnError
from gemkiln.events import Reply

# More than one, so that slots stay busy while the oldest reply is awaited.
OPEN_PER_SLOT = 3
BUSY_WAIT_SECONDS = 0.05


def replies_in_order(
    starts: Iterable[Callable[[], Stream]], slots: int
) -> Generator[Reply | GemkilnError]:
    opened: deque[Stream | GemkilnError] = deque()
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
            if isinstance(unfinished, Stream):
                unfinished.close()


def _try(start: Callable[[], Stream]) -> Stream | GemkilnError | None:
    try:
        return start()
    except GemkilnError as error:
        return None if isinstance(error, BusyError) else _bare(error)


def _outcome(stream: Stream | GemkilnError) -> Reply | GemkilnError:
    try:
        return result_of(stream, Reply) if isinstance(stream, Stream) else stream
    except GemkilnError as error:
        return _bare(error)


def _bare(error: GemkilnError) -> GemkilnError:
    """Without its traceback and cause, which hold the request's pictures."""
    return copy.copy(error)
