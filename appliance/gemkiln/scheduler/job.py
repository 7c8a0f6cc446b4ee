"""A request while the scheduler has it, and the queue of events to its caller."""

import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from queue import SimpleQueue

from gemkiln.cache.sequence import SequenceState
from gemkiln.decoding.task import Task
from gemkiln.errors import GemkilnError
from gemkiln.events import Progress


class Job:
    """A caller only reads its own events, so a slow or forgotten stream holds nobody up."""

    def __init__(self, task: Task, on_end: Callable[[], None] | None = None) -> None:
        self.task = task
        self._on_end = on_end
        # Events, the result or a GemkilnError, and last None.
        self.events: SimpleQueue[object] = SimpleQueue()
        # Called after events have been sent, to wake a reader on an event loop.
        self.on_events: Callable[[], None] | None = None
        self.cancelled = self.ended = False
        # It has one from its admission until it ends or is set back.
        self.sequence: SequenceState | None = None
        self.lacks_pages = False
        # The number of the last batch in which it had a pass or a round.
        self.last_turn = 0
        # Requests that were ahead of it in the queue: at first, and when it was last told.
        self._first_ahead = self._last_ahead = 0

    def send(self, events: Iterable[object]) -> None:
        for event in events:
            self.events.put(event)
        if wake := self.on_events:
            wake()

    def tell_place(self, ahead: int) -> None:
        if not self._first_ahead or ahead < self._last_ahead:
            total = self._first_ahead = self._first_ahead or ahead
            self._last_ahead = ahead
            self.send([Progress(stage="queue", done=total - ahead, total=total)])

    def release(self) -> None:
        if self.sequence:
            self.sequence.release()
        self.sequence = None

    def end(self, last_events: Iterable[object] = ()) -> None:
        """The events go last, so that the caller's next request finds the room free."""
        if self.ended:
            return
        self.ended = True
        self.release()
        del self.task  # or an unread stream would hold the prompt's pictures
        on_end, self._on_end = self._on_end, None
        if on_end:
            on_end()
        self.send([*last_events, None])

    def fail(self, cause: Exception) -> None:
        traceback.clear_frames(cause.__traceback__)  # they hold the whole batch
        self.end([cause if isinstance(cause, GemkilnError) else _explained(cause)])

    @contextmanager
    def failing_alone(self) -> Iterator[None]:
        """An exception ends this job, and spares the thread and all others."""
        try:
            yield
        except Exception as error:
            self.fail(error)


def _explained(cause: Exception) -> GemkilnError:
    error = GemkilnError(
        f"The model could not be run: {cause}. "
        "If memory is short, use a shorter prompt or a lower image_tokens."
    )
    error.__cause__ = cause
    return error
