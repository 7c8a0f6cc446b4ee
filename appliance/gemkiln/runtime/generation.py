"""One request's way from prompt to reply: encode what is pending, denoise a canvas, repeat."""

import time
from collections.abc import Sequence

import numpy as np

from gemkiln.bundle.model import Model
from gemkiln.events import CanvasStats, Event, FinishReason, Progress, Reply, Stats
from gemkiln.options import Options
from gemkiln.prompt.builder import ImageSpan, Prompt
from gemkiln.reply.writer import ReplyWriter
from gemkiln.runtime.canvas import Canvas
from gemkiln.runtime.pages import PageTable
from gemkiln.runtime.segments import Chunk, Samples, Segment


def chunk_end(start: int, limit: int, images: Sequence[ImageSpan]) -> int:
    """A picture's tokens see each other, so a chunk ends before a picture or holds all of it."""
    for span in images:
        if span.start < limit < span.end:
            return span.start if span.start > start else span.end
    return limit


class Generation:
    def __init__(self, model: Model, prompt: Prompt, options: Options, writer: ReplyWriter) -> None:
        self._model = model
        self._prompt = prompt
        self._options = options
        self._writer = writer
        self._ids = list(prompt.ids)
        self._encoded = 0
        self._canvases: list[CanvasStats] = []
        self._canvas = self._next_canvas()
        self._created = time.perf_counter()
        self._started = self._prefill_seconds = 0.0

    @property
    def finished(self) -> bool:
        return self._writer.finish_reason is not None

    def next_segment(self, table: PageTable, chunk_tokens: int) -> Segment:
        start = self._encoded
        if start == 0:
            self._started = time.perf_counter()
        if start == len(self._ids):
            return self._canvas.next_pass(table)
        end = chunk_end(start, min(start + chunk_tokens, len(self._ids)), self._prompt.images)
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

    def finish_chunk(self, chunk: Chunk) -> list[Event]:
        self._encoded += len(chunk.ids)
        if self._encoded != len(self._prompt.ids):
            return []
        self._prefill_seconds = time.perf_counter() - self._started
        return [self._prefill_progress()]

    def finish_pass(self, samples: Samples) -> list[Event]:
        events: list[Event] = [self._canvas.advance(samples)]
        if self._canvas.outcome is None:
            return events
        self._canvases.append(self._canvas.outcome)
        events += self._writer.extend(self._canvas.draft)
        if self._writer.finish_reason:
            return [*events, self._reply(self._writer.finish_reason)]
        self._ids += self._canvas.draft
        self._canvas = self._next_canvas()
        return events

    def _next_canvas(self) -> Canvas:
        return Canvas(len(self._canvases), len(self._ids), self._model, self._options)

    def _prefill_progress(self) -> Progress:
        return Progress(stage="prefill", done=self._encoded, total=len(self._prompt.ids))

    def _reply(self, finish_reason: FinishReason) -> Reply:
        return Reply(
            text=self._writer.text,
            thinking=self._writer.thinking,
            tool_calls=[],
            finish_reason=finish_reason,
            prompt_ids=self._prompt.ids,
            token_ids=self._writer.token_ids,
            stats=Stats(
                seed=self._options.seed,
                prompt_tokens=len(self._prompt.ids),
                returned_tokens=len(self._writer.token_ids),
                seconds=time.perf_counter() - self._created,
                prefill_seconds=self._prefill_seconds,
                canvases=self._canvases,
            ),
        )
