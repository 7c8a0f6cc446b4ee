"""What every kind of request does: encode its pending tokens, then make passes or rounds."""

import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from gemkiln.bundle.model import Model
from gemkiln.cache.pages import PageTable
from gemkiln.cache.prefixes import Keys
from gemkiln.chat.prompt.prompt import Prompt
from gemkiln.decoding.canvas import require_numbers
from gemkiln.events import CanvasStats, Event, Progress, Stats
from gemkiln.media.image_grid import ImageSpan
from gemkiln.options import Options
from gemkiln.runner.segments import CanvasPass, Chunk, Outcome, Round, Segment


@dataclass(frozen=True)
class Request:
    """`received` is on the clock of `time.perf_counter`."""

    model: Model
    prompt: Prompt
    options: Options
    received: float


def chunk_end(start: int, limit: int, images: Sequence[ImageSpan]) -> int:
    """A picture's tokens see each other, so a chunk ends before a picture or holds all of it."""
    for span in images:
        if span.start < limit < span.end:
            return span.start if span.start > start else span.end
    return limit


class Task(ABC):
    """Its last event is its result."""

    def __init__(self, request: Request) -> None:
        self._model, self._prompt, self._options = request.model, request.prompt, request.options
        self._received = request.received
        self._ids = list(request.prompt.ids)
        self._encoded = self._cached = 0
        # Tokens at the end that no chunk takes, because a round will.
        self._held = 0
        self._pins: set[int] = set()
        self._canvases: list[CanvasStats] = []
        self._queue_seconds = self._prefill_seconds = 0.0
        self.keys = request.prompt.keys()
        self.finished = False

    @property
    def pending(self) -> int:
        return len(self._ids) - self._held - self._encoded

    @property
    def encoded_keys(self) -> Keys:
        """Of the prompt so far. A reply is never rendered again as it was written."""
        return self.keys[: self._encoded]

    @property
    def at_pin(self) -> bool:
        """Whether this is a place where later prompts are likely to part from this one."""
        return self._encoded in self._pins

    def begin(self, cached: int, common: int) -> list[Event]:
        self._encoded = self._cached = cached
        self._pins = {self._prompt.system_end, common, len(self._ids) - self._held}
        self._queue_seconds = self._seconds()
        return [] if self.pending else [self._prefill_progress()]

    def chunk_length(self, room: int) -> int:
        """More than `room` only for a picture that comes next."""
        start = self._encoded
        limit = min([start + min(room, self.pending), *(pin for pin in self._pins if pin > start)])
        return chunk_end(start, limit, self._prompt.images) - start

    def next_chunk(self, table: PageTable, length: int) -> Chunk:
        start, end = self._encoded, self._encoded + length
        table.prepare(start, end)
        images = tuple(span for span in self._prompt.images if start <= span.start < end)
        return Chunk(table, start, np.array(self._ids[start:end], np.int32), images)

    def announce(self, segment: Segment) -> list[Event]:
        """What a user waits for while the segment runs."""
        if not isinstance(segment, Chunk) or self._canvases:
            return []
        if not segment.images:
            return [self._prefill_progress()]
        done = sum(span.start < segment.start for span in self._prompt.images)
        return [Progress(stage="images", done=done, total=len(self._prompt.images))]

    def finish_chunk(self, chunk: Chunk, finite: Outcome) -> list[Event]:
        require_numbers(finite)  # before its pages can be remembered for others
        self._encoded += len(chunk.ids)
        if self.pending or len(self._ids) != len(self._prompt.ids):
            return []
        self._prefill_seconds = self._seconds() - self._queue_seconds
        return [self._prefill_progress()]

    @abstractmethod
    def next_pass(self, table: PageTable) -> CanvasPass | Round: ...

    @abstractmethod
    def finish_pass(self, outcome: Outcome) -> Sequence[object]: ...

    def _seconds(self) -> float:
        return time.perf_counter() - self._received

    def _prefill_progress(self) -> Progress:
        total = len(self._prompt.ids)
        return Progress(stage="prefill", done=self._encoded if self.pending else total, total=total)

    def _stats(self, returned: int, first_text: float | None = None, retries: int = 0) -> Stats:
        return Stats(
            seed=self._options.seed,
            prompt_tokens=len(self._prompt.ids),
            cached_tokens=self._cached,
            returned_tokens=returned,
            dropped_messages=self._prompt.dropped_messages,
            retries=retries,
            seconds=self._seconds(),
            queue_seconds=self._queue_seconds,
            prefill_seconds=self._prefill_seconds,
            first_text_seconds=first_text,
            canvases=self._canvases,
        )
