"""The continuation of a raw prompt, and the log probabilities of that prompt's own tokens."""

from dataclasses import replace

from gemkiln.cache.sequence import SequenceState
from gemkiln.chat.grammars.guide import Guide
from gemkiln.chat.reply.channels import PlainText
from gemkiln.chat.reply.logprobs import EveryLogprob, Logprobs
from gemkiln.chat.reply.writer import ReplyWriter
from gemkiln.decoding.generation import Generation
from gemkiln.decoding.task import Request
from gemkiln.errors import ContextError, RequestError
from gemkiln.events import Event, FinishReason, Logprob, Reply
from gemkiln.families.chat_format import ChatFormat
from gemkiln.runner.segments import Chunk, ChunkLogits, Outcome


class Completion(Generation):
    def __init__(
        self,
        request: Request,
        chat_format: ChatFormat,
        context: int,
        guide: Guide | None,
        *,
        scored: bool,
    ) -> None:
        _require_room(len(request.prompt.ids), context - (request.options.max_tokens != 0))
        super().__init__(request, chat_format, context, guide)
        self._scorer = Logprobs(chat_format.vocabulary, request.options.top_logprobs)
        # Entry n is for the prompt's token n + 1.
        self._scores: list[Logprob] | None = [] if scored else None
        if scored:  # a position from the prefix cache has no logits
            self.keys = self.keys[:0]

    def next_chunk(self, sequence: SequenceState, length: int) -> Chunk:
        return replace(super().next_chunk(sequence, length), wants_logits=self._scores is not None)

    def finish_chunk(self, chunk: Chunk, finite: Outcome) -> list[Event]:
        if not isinstance(finite, ChunkLogits):
            return super().finish_chunk(chunk, finite)
        events = super().finish_chunk(chunk, finite.finite)
        assert self._scores is not None
        following = self._prompt.ids[chunk.start + 1 : chunk.start + 1 + len(chunk.ids)]
        self._scores[chunk.start : chunk.start + len(following)] = map(
            self._scorer.scored, following, finite.logits
        )
        return events

    def finish_pass(self, outcome: Outcome) -> list[Event]:
        if self._options.max_tokens == 0:  # a task ends only after a pass, so one round is run
            return [self._reply("length")]
        return super().finish_pass(outcome)

    def _new_writer(self) -> ReplyWriter:
        options, vocabulary = self._options, self._format.vocabulary
        logprobs = EveryLogprob(vocabulary, options.top_logprobs) if options.logprobs else None
        return ReplyWriter(PlainText(vocabulary), self._ends, options.stop, self._limit, logprobs)

    def _reply(self, finish_reason: FinishReason) -> Reply:
        return replace(super()._reply(finish_reason), prompt_logprobs=self._scores)

    @property
    def _is_blank(self) -> bool:
        """A text may rightly end where the prompt does."""
        return False


def _require_room(tokens: int, most: int) -> None:
    if not tokens:
        raise RequestError("The prompt has no tokens. Give at least one.", param="prompt")
    if tokens > most:
        raise ContextError(
            f"The prompt has {tokens:,} tokens, and the context has room for {most:,}. "
            "Shorten it, or start with a larger context.",
            param="prompt",
        )
