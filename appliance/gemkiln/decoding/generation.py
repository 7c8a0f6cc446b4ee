"""A reply, which grows by a denoised canvas or by a round of drawn tokens until its text ends."""

import logging
from dataclasses import replace

from gemkiln.cache.sequence import SequenceState
from gemkiln.chat.grammars.guide import Guide
from gemkiln.chat.reply.bare_calls import BareCalls
from gemkiln.chat.reply.channels import ChannelSplitter
from gemkiln.chat.reply.logprobs import Logprobs
from gemkiln.chat.reply.writer import ReplyWriter
from gemkiln.decoding.canvas import Canvas, require_numbers
from gemkiln.decoding.rounds import Rounds
from gemkiln.decoding.task import Request, Task
from gemkiln.errors import GemkilnError
from gemkiln.events import CanvasStats, Delta, Event, FinishReason, Reply
from gemkiln.families.chat_format import ChatFormat
from gemkiln.runner.segments import CanvasPass, Outcome, Round, RoundResult, Samples


class Generation(Task):
    """It has a canvas while it denoises, and none while it goes left to right.

    With a guide, it keeps of a canvas what is valid, and from the first violation on it goes left
    to right under the guide's masks.
    """

    def __init__(
        self,
        request: Request,
        chat_format: ChatFormat,
        context: int,
        guide: Guide | None,
    ) -> None:
        super().__init__(request)
        self._format = chat_format
        self._guide = guide
        most = self._options.max_tokens
        self._limit = min(context - len(self._ids), context if most is None else most)
        self._ends = () if self._options.ignore_eos else self._model.tokens.end
        self._writer = self._new_writer()
        self._rounds = Rounds(self._options, self._model.sampling, self._ids, guide)
        self._canvas: Canvas | None = None
        if self._options.mode == "diffusion":
            self._canvas = Canvas(0, len(self._ids), self._model, self._options)
        else:
            self._held = 1
        # A round may start from the prompt's last token, so no cached prefix may end later.
        if self._held or (guide and not guide.is_free):
            self.keys = self.keys[:-1]
        self._blank_steps = 0
        self._first_text: float | None = None

    def next_pass(self, sequence: SequenceState) -> CanvasPass | Round:
        if self._canvas:
            return self._canvas.next_pass(sequence)
        room = self._limit - len(self._writer.token_ids)
        return self._rounds.next_round(sequence, self._ids, room)

    def finish_pass(self, outcome: Outcome) -> list[Event]:
        if isinstance(outcome, RoundResult):
            return self._finish_round(outcome)
        assert self._canvas and isinstance(outcome, Samples)
        step, stats = self._canvas.advance(outcome), self._canvas.outcome
        return [step, *(self._commit(self._canvas.draft, stats, outcome) if stats else ())]

    def _finish_round(self, drawn: RoundResult) -> list[Event]:
        require_numbers(drawn.finite)
        if self._guide:
            # A token that was drawn freely may show a bare call, and break it. It is drawn again.
            was_free, kept = self._guide.is_free, self._guide.take(drawn.tokens)
            if kept != drawn.tokens and not was_free:
                raise GemkilnError("The reply left its grammar, and was dropped. Ask again.")
            drawn = replace(drawn, tokens=kept)
        self._ids += drawn.tokens
        self._encoded += len(drawn.tokens)
        before = len(self._writer.token_ids)
        deltas = self._writer.extend(drawn.tokens, drawn.logits)
        self._rounds.count(drawn, len(self._writer.token_ids) - before)
        return self._written(deltas)

    def _commit(self, canvas: list[int], stats: CanvasStats, samples: Samples) -> list[Event]:
        tokens = self._guide.take(canvas) if self._guide else canvas
        deltas = self._writer.extend(tokens, samples.logits)
        if not self._canvases:
            if self._is_blank and not self._blank_steps:
                self._retry(stats.steps)
                return []
            stats = replace(stats, steps=stats.steps + self._blank_steps)
        self._canvases.append(stats)
        self._ids += tokens
        if len(tokens) == len(canvas):
            self._canvas = Canvas(len(self._canvases), len(self._ids), self._model, self._options)
        else:
            self._canvas, self._held = None, 1
            self._encoded = min(self._encoded, len(self._ids) - 1)
        return self._written(deltas)

    @property
    def _is_blank(self) -> bool:
        """A reply that is continued may rightly have nothing to add."""
        return self._writer.is_blank and not self._options.continue_final_message

    def _retry(self, blank_steps: int) -> None:
        self._blank_steps, self._writer = blank_steps, self._new_writer()
        self._canvas = Canvas(0, len(self._ids), self._model, self._options, retry=True)
        if self._guide:
            self._guide.restart()

    def _written(self, deltas: list[Delta]) -> list[Event]:
        if deltas and self._first_text is None:
            self._first_text = self._seconds()
        reason = self._writer.finish_reason
        return [*deltas, self._reply(reason)] if reason else [*deltas]

    def _new_writer(self) -> ReplyWriter:
        options = self._options
        splitter = ChannelSplitter(
            self._format,
            self._prompt.ids,
            thinking=options.thinking,
            tools=options.tools,
            bare_calls=BareCalls.of_reply(self._format, options, self._prompt.ids),
        )
        logprobs = (
            Logprobs(self._format.vocabulary, options.top_logprobs) if options.logprobs else None
        )
        return ReplyWriter(splitter, self._ends, options.stop, self._limit, logprobs)

    def _reply(self, finish_reason: FinishReason) -> Reply:
        self.finished, writer = True, self._writer
        if self._is_blank:
            logging.getLogger("gemkiln").warning("The model's reply is empty. Reword the request.")
        stats = self._stats(len(writer.token_ids), self._first_text, int(self._blank_steps > 0))
        if self._guide:
            if finish_reason == "stop":
                self._guide.leftovers.require_fit(writer.text)
            stats = replace(stats, misfits=self._guide.leftovers.misfits(writer.calls))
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
            stats=replace(stats, drafts=self._rounds.stats, thinking_tokens=writer.thinking_tokens),
            stop_string=writer.stop_string,
            logprobs=writer.logprobs.sent if writer.logprobs else None,
        )
