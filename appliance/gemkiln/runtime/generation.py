"""A reply, which grows by a denoised canvas or by a round of drawn tokens until its text ends."""

import logging
from dataclasses import replace

from gemkiln.events import CanvasStats, Delta, Event, FinishReason, Reply
from gemkiln.prompt.vocabulary import Vocabulary
from gemkiln.reply.channels import ChannelSplitter
from gemkiln.reply.writer import ReplyWriter
from gemkiln.runtime.canvas import Canvas
from gemkiln.runtime.pages import PageTable
from gemkiln.runtime.rounds import Rounds
from gemkiln.runtime.segments import CanvasPass, Drawn, Outcome, Round, Samples
from gemkiln.runtime.task import Request, Task


class Generation(Task):
    """It has a canvas while it denoises, and none while it goes left to right."""

    def __init__(
        self, request: Request, vocabulary: Vocabulary, context: int, *, has_drafter: bool
    ) -> None:
        super().__init__(request)
        self._vocabulary = vocabulary
        self._limit = min(context - len(self._ids), self._options.max_tokens or context)
        self._writer = self._new_writer()
        self._rounds = Rounds(self._options, has_drafter=has_drafter)
        self._canvas: Canvas | None = None
        if self._options.mode == "diffusion":
            self._canvas = Canvas(0, len(self._ids), self._model, self._options)
        else:
            self._held, self.keys = 1, self.keys[:-1]
        self._blank_steps = 0
        self._first_text: float | None = None

    def next_pass(self, table: PageTable) -> CanvasPass | Round:
        if self._canvas:
            return self._canvas.next_pass(table)
        room = self._limit - len(self._writer.token_ids)
        return self._rounds.next_round(table, self._encoded, self._ids[-1], room)

    def finish_pass(self, outcome: Outcome) -> list[Event]:
        if isinstance(outcome, Drawn):
            tokens = self._rounds.advance(outcome)
            self._ids += tokens
            self._encoded += len(tokens)
            return self._written(self._writer.extend(tokens))
        assert self._canvas and isinstance(outcome, Samples)
        step, stats = self._canvas.advance(outcome), self._canvas.outcome
        return [step, *(self._commit(self._canvas.draft, stats) if stats else ())]

    def _commit(self, tokens: list[int], stats: CanvasStats) -> list[Event]:
        deltas = self._writer.extend(tokens)
        if not self._canvases:
            if self._writer.is_blank and not self._blank_steps:
                self._blank_steps, self._writer = stats.steps, self._new_writer()
                self._canvas = Canvas(0, len(self._ids), self._model, self._options, retry=True)
                return []
            stats = replace(stats, steps=stats.steps + self._blank_steps)
        self._canvases.append(stats)
        self._ids += tokens
        self._canvas = Canvas(len(self._canvases), len(self._ids), self._model, self._options)
        return self._written(deltas)

    def _written(self, deltas: list[Delta]) -> list[Event]:
        if deltas and self._first_text is None:
            self._first_text = self._seconds()
        reason = self._writer.finish_reason
        return [*deltas, self._reply(reason)] if reason else [*deltas]

    def _new_writer(self) -> ReplyWriter:
        options = self._options
        splitter = ChannelSplitter(
            self._vocabulary, self._prompt.ids, thinking=options.thinking, tools=bool(options.tools)
        )
        return ReplyWriter(splitter, self._model.tokens.end, options.stop, self._limit)

    def _reply(self, finish_reason: FinishReason) -> Reply:
        self.finished, writer = True, self._writer
        if writer.is_blank:
            logging.getLogger("gemkiln").warning("The model's reply is empty. Reword the request.")
        stats = self._stats(len(writer.token_ids), self._first_text, int(self._blank_steps > 0))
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
            stats=replace(stats, drafts=self._rounds.stats),
        )
