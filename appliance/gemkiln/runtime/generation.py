"""A reply: denoise a canvas, encode it, and go on to the next until the text ends."""

import logging
from dataclasses import replace

from gemkiln.events import Delta, Event, FinishReason, Reply
from gemkiln.prompt.vocabulary import Vocabulary
from gemkiln.reply.channels import ChannelSplitter
from gemkiln.reply.writer import ReplyWriter
from gemkiln.runtime.canvas import Canvas
from gemkiln.runtime.pages import PageTable
from gemkiln.runtime.segments import CanvasPass, Outcome, Samples
from gemkiln.runtime.task import Request, Task


class Generation(Task):
    def __init__(self, request: Request, vocabulary: Vocabulary, context: int) -> None:
        super().__init__(request)
        self._vocabulary = vocabulary
        self._limit = min(context - len(self._ids), self._options.max_tokens or context)
        self._writer = self._new_writer()
        self._canvas = Canvas(0, len(self._ids), self._model, self._options)
        self._blank_steps = 0
        self._first_text: float | None = None

    def next_pass(self, table: PageTable) -> CanvasPass:
        return self._canvas.next_pass(table)

    def finish_pass(self, outcome: Outcome) -> list[Event]:
        assert isinstance(outcome, Samples)
        step, stats = self._canvas.advance(outcome), self._canvas.outcome
        if stats is None:
            return [step]
        deltas = self._writer.extend(self._canvas.draft)
        if not self._canvases:
            if self._writer.is_blank and not self._blank_steps:
                self._blank_steps, self._writer = stats.steps, self._new_writer()
                self._canvas = Canvas(0, len(self._ids), self._model, self._options, retry=True)
                return [step]
            stats = replace(stats, steps=stats.steps + self._blank_steps)
        self._canvases.append(stats)
        self._note_first(deltas)
        if self._writer.finish_reason:
            return [step, *deltas, self._reply(self._writer.finish_reason)]
        self._ids += self._canvas.draft
        self._canvas = Canvas(len(self._canvases), len(self._ids), self._model, self._options)
        return [step, *deltas]

    def _new_writer(self) -> ReplyWriter:
        options = self._options
        splitter = ChannelSplitter(
            self._vocabulary, self._prompt.ids, thinking=options.thinking, tools=bool(options.tools)
        )
        return ReplyWriter(splitter, self._model.tokens.end, options.stop, self._limit)

    def _note_first(self, deltas: list[Delta]) -> None:
        if deltas and self._first_text is None:
            self._first_text = self._seconds()

    def _reply(self, finish_reason: FinishReason) -> Reply:
        self.finished, writer = True, self._writer
        if writer.is_blank:
            logging.getLogger("gemkiln").warning("The model's reply is empty. Reword the request.")
        return Reply(
            text=writer.text,
            thinking=writer.thinking,
            tool_calls=[
                call.in_message(self._options.seed, len(self._prompt.ids), number)
                for number, call in enumerate(writer.calls)
            ],
            finish_reason=finish_reason,
            prompt_ids=self._prompt.ids,
            token_ids=writer.token_ids,
            stats=self._stats(len(writer.token_ids), self._first_text, int(self._blank_steps > 0)),
        )
