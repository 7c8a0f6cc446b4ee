"""OpenAI's Completions: raw text, continued left to right, with no chat template."""

import codecs
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Annotated, Any

from pydantic import Field

from gemkiln.api.appliance import Appliance
from gemkiln.chat.prompt.raw import RawPrompt
from gemkiln.events import Delta, Event, Logprob, Reply
from gemkiln.options import CHAT_OPTIONS, MOST_ALTERNATIVES
from gemkiln.server.errors import Refusal
from gemkiln.server.protocols.choices import MOST_CHOICES, Choices, ChoicesWriter, StreamOptions
from gemkiln.server.protocols.parts import Stop, Stops
from gemkiln.server.protocols.protocol import Json, ReplyOrder, Route, Sent, with_options
from gemkiln.server.protocols.tokens import TokenIds

NEED_A_TEMPLATE = (
    *("tools", "tool_choice", "parallel_tool_calls", "thinking", "truncate"),
    *("continue_final_message", "image_tokens", "strip_tokens"),
)
RAW_OPTIONS = tuple(name for name in CHAT_OPTIONS if name not in NEED_A_TEMPLATE)
USUAL_TOKENS = 16
Several = Field(min_length=1, max_length=MOST_CHOICES, fail_fast=True)


class CompletionBody(with_options(RAW_OPTIONS)):  # type: ignore[misc]
    prompt: str | Annotated[list[str], Several] | TokenIds | Annotated[list[TokenIds], Several]
    echo: bool | None = None
    logprobs: int | None = Field(None, ge=0, le=MOST_ALTERNATIVES)
    logit_bias: dict[str, float] | None = None
    add_special_tokens: bool | None = None
    n: Choices | None = None
    stop: Stop | Stops | None = None
    stop_sequences: Stops | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None


class CompletionOrder(ReplyOrder[CompletionBody]):
    allowed = RAW_OPTIONS
    own_fields = ("prompt", "echo", "logprobs", "add_special_tokens", "n", "stream")
    prompt_field = "prompt"

    def __init__(self, body: CompletionBody) -> None:
        super().__init__(body)
        self.choices, self.streamed = body.n or 1, bool(body.stream)
        if "max_tokens" not in body.model_fields_set:  # null and -1 lift the limit
            self.fallbacks = {"max_tokens": USUAL_TOKENS}
        given = body.prompt
        is_one = isinstance(given, str) or not given or isinstance(given[0], int)
        contents: list[Any] = [given] if is_one else list(given)
        if len(contents) * self.choices > MOST_CHOICES:
            message = f"The prompts times n are more than {MOST_CHOICES}. Send fewer at once."
            raise Refusal(400, message, "invalid_value", "n")
        scored, add_start = body.logprobs is not None, body.add_special_tokens is not False
        self.prompts = [
            RawPrompt(content, add_start=add_start, scored=bool(body.echo and scored))
            for content in contents
        ]
        self.options.setdefault("mode", "autoregressive")
        self.set_option("logprobs", scored, "logprobs")
        self.set_option("top_logprobs", body.logprobs, "logprobs")

    @property
    def content(self) -> Any:
        return [self.body.prompt, self.options]

    def writer(self, appliance: Appliance) -> "CompletionWriter":
        return CompletionWriter(self, appliance)


class Scores:
    """The log probabilities of one choice, as four lists with an entry for each token."""

    def __init__(self) -> None:
        self._characters = codecs.getincrementaldecoder("utf-8")("replace")
        self._offset = 0
        self._rows: list[tuple[str, int, float | None, dict[str, float] | None]] = []

    def add_prompt(self, spelled: list[str], entries: Sequence[Logprob], echoed: str) -> None:
        """Nothing predicts the first token. If it is an added start token, the echo lacks it."""
        self._rows.append((spelled[0], 0, None, None))
        offset = len(spelled[0]) if echoed.startswith(spelled[0]) else 0
        for text, entry in zip(spelled[1:], entries, strict=True):
            self._add(entry, offset)
            offset += len(text)
        self._offset = len(echoed)

    def add_reply(self, entries: Sequence[Logprob]) -> None:
        for entry in entries:
            self._add(entry, self._offset)
            self._offset += len(self._characters.decode(bytes(entry.bytes)))

    def take(self) -> Json:
        rows, self._rows = self._rows, []
        names = ("tokens", "text_offset", "token_logprobs", "top_logprobs")
        return {name: [row[column] for row in rows] for column, name in enumerate(names)}

    def _add(self, entry: Logprob, offset: int) -> None:
        """The chosen token is always among the alternatives. They are keyed by text, so of two
        tokens with the same text only the likelier is listed.
        """
        top: dict[str, float] = {}
        for other in (*entry.top_logprobs, entry):
            top.setdefault(other.token, other.logprob)
        self._rows.append((entry.token, offset, entry.logprob, top))


class CompletionWriter(ChoicesWriter):
    id_prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def __init__(self, order: CompletionOrder, appliance: Appliance) -> None:
        super().__init__(order, appliance)
        self._scores: defaultdict[int, Scores] = defaultdict(Scores)

    def _choice(self, index: int, reply: Reply) -> Json:
        scores, echoed = Scores(), ""
        if self._order.body.echo:
            content = self._order.prompts[index // self._order.choices].content
            spelled = self._appliance.spell(reply.prompt_ids)
            echoed = content if isinstance(content, str) else "".join(spelled)
            if reply.prompt_logprobs is not None:
                scores.add_prompt(spelled, reply.prompt_logprobs, echoed)
        return self._piece(echoed + reply.text, scores, reply.logprobs or ())

    def _chunks(self, index: int, event: Event) -> Iterator[Sent]:
        """The prompt's scores come only with the Reply, so an echo is sent as one chunk."""
        echoes = self._order.body.echo
        if isinstance(event, Delta) and not echoes:
            yield self._chunk(index, self._piece(event.text, self._scores[index], event.logprobs))
        elif isinstance(event, Reply) and self._order.streamed:
            last = self._choice(index, event) if echoes else {"text": ""}
            last["finish_reason"] = event.finish_reason
            yield self._chunk(index, last, stats=self._order.stats(event.stats))

    def _piece(self, text: str, scores: Scores, entries: Sequence[Logprob]) -> Json:
        scores.add_reply(entries)
        return {
            "text": text,
            "logprobs": scores.take() if self._order.options["logprobs"] else None,
        }


ROUTE = Route(
    "/v1/completions", "OpenAI's Completions", CompletionBody, CompletionOrder, streams=True
)
