"""What every kind of request does: encode its pending tokens, then make passes or rounds."""

import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from gemkiln.bundle.model import Model
from gemkiln.cache.prefixes import Keys, Role
from gemkiln.cache.sequence import SequenceState
from gemkiln.chat.prompt.prompt import Prompt
from gemkiln.decoding.canvas import require_numbers
from gemkiln.events import CanvasStats, Event, Progress, Stats
from gemkiln.media.image_grid import ImageSpan
from gemkiln.options import Options
from gemkiln.runner.segments import CanvasPass, Chunk, Outcome, Round, Segment

NEAR_TOKENS = 16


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
    """Its last event is its result.

    It holds tokens and no pages, so it can lose its sequence between any two batches and go on.
    """

    def __init__(self, request: Request) -> None:
        self._model, self._prompt, self._options = request.model, request.prompt, request.options
        self._received = request.received
        self._ids = list(request.prompt.ids)
        self._encoded = self._cached = 0
        # Tokens at the end that no chunk takes, because a round will.
        self._held = 0
        self._pins: dict[int, Role] = {}
        self._prompt_end = len(self._ids)
        self._was_prefilled = False
        self._canvases: list[CanvasStats] = []
        self._queue_seconds = self._prefill_seconds = 0.0
        self.keys = request.prompt.keys()
        self.largest_picture = max((s.end - s.start for s in request.prompt.images), default=0)
        self.has_begun = self.finished = False

    @property
    def pending(self) -> int:
        return len(self._ids) - self._held - self._encoded

    @property
    def length(self) -> int:
        """Of the prompt and the reply so far."""
        return len(self._ids)

    @property
    def encoded(self) -> int:
        return self._encoded

    @property
    def has_read_prompt(self) -> bool:
        return self._encoded >= self._prompt_end

    @property
    def known_keys(self) -> Keys:
        """What the prefix cache may supply. A round starts from a reply's last token."""
        if not self._has_written:
            return self.keys
        reply = np.array(self._ids[len(self._prompt.ids) : -1], np.int64)
        return np.concatenate([self._prompt.keys(), reply])

    @property
    def encoded_keys(self) -> Keys:
        return (self.known_keys if self._encoded > len(self.keys) else self.keys)[: self._encoded]

    @property
    def pin(self) -> Role | None:
        """Set at a place where later prompts are likely to part from this one."""
        return self._pins.get(self._encoded)

    def pin_near(self, position: int) -> int:
        """For a prompt that parts from this one at `position`. A pin a few tokens earlier, such as
        at the system turn's end, serves as well and saves a window of pages.
        """
        near = (pin for pin in self._pins if 0 <= position - pin < NEAR_TOKENS)
        position = max((pin for pin in near if pin > self._encoded), default=position)
        self._pins.setdefault(position, "shared")
        return position

    def begin(self, cached: int, common: int) -> list[Event]:
        """It is called again after a set-back, and the stats keep the first call's figures."""
        if not self.has_begun:
            self._cached, self._queue_seconds = cached, self._seconds()
            self._prompt_end = len(self._ids) - self._held
        self._encoded, self.has_begun = cached, True
        self._pins = {self._prompt.system_end: "shared", self._prompt_end: "prompt"}
        if cached < common < self._prompt_end:
            self._pins[common] = "shared"
        return [] if self.pending else self._prompt_is_read()

    def announce_wait(self, encoded: int) -> list[Event]:
        """While another request encodes the beginning that they share."""
        if self.has_begun:
            return []
        return [Progress(stage="prefill", done=encoded, total=len(self._prompt.ids))]

    def chunk_length(self, room: int) -> int:
        """More than `room` only for a picture that comes next."""
        start = self._encoded
        limit = min([start + min(room, self.pending), *(pin for pin in self._pins if pin > start)])
        return chunk_end(start, limit, self._prompt.images) - start

    def next_chunk(self, sequence: SequenceState, length: int) -> Chunk:
        start, end = self._encoded, self._encoded + length
        images = tuple(span for span in self._prompt.images if start <= span.start < end)
        return Chunk(sequence, start, np.array(self._ids[start:end], np.int32), images)

    def announce(self, segment: Segment) -> list[Event]:
        """What a user waits for while the segment runs."""
        if not isinstance(segment, Chunk) or self._was_prefilled:
            return []
        if not segment.images:
            return [self._prefill_progress()]
        done = sum(span.start < segment.start for span in self._prompt.images)
        return [Progress(stage="images", done=done, total=len(self._prompt.images))]

    def finish_chunk(self, chunk: Chunk, finite: Outcome) -> list[Event]:
        require_numbers(finite)  # before its pages can be remembered for others
        self._encoded += len(chunk.ids)
        if self.pending or self._was_prefilled:
            return []
        self._prefill_seconds = self._seconds() - self._queue_seconds
        return self._prompt_is_read()

    @abstractmethod
    def next_pass(self, sequence: SequenceState) -> CanvasPass | Round: ...

    @abstractmethod
    def finish_pass(self, outcome: Outcome) -> Sequence[object]: ...

    @property
    def _has_written(self) -> bool:
        return len(self._ids) > len(self._prompt.ids)

    def _prompt_is_read(self) -> list[Event]:
        told, self._was_prefilled = self._was_prefilled, True
        return [] if told else [self._prefill_progress()]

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
