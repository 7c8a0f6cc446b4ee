"""What OpenAI's two completion protocols share: several choices, their chunks and their usage."""

import secrets
import time
from abc import abstractmethod
from collections.abc import Iterable, Iterator
from typing import Annotated, Any, ClassVar

from pydantic import BaseModel, ConfigDict, Field

from gemkiln.api.appliance import Appliance
from gemkiln.events import Delta, Event, Progress, Reply
from gemkiln.server.errors import OpenAiError, Refusal
from gemkiln.server.protocols.protocol import Json, ReplyOrder, Sent, Writer

MOST_CHOICES = 128
Choices = Annotated[int, Field(ge=1, le=MOST_CHOICES)]
DONE = Sent("[DONE]")


class StreamOptions(BaseModel):
    model_config = ConfigDict(strict=True, extra="allow")

    # Excluded from a dump, which leaves the members that are to be sorted out.
    include_usage: bool | None = Field(default=None, exclude=True)
    continuous_usage_stats: bool | None = Field(default=None, exclude=True)


class ChoicesWriter(Writer):
    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, order: ReplyOrder[Any], appliance: Appliance) -> None:
        self._order, self._appliance = order, appliance
        asked = order.body.stream_options or StreamOptions()
        self._continuous_usage = asked.continuous_usage_stats
        self._with_usage = asked.include_usage or asked.continuous_usage_stats
        self._heading = {
            "id": f"{self.id_prefix}-{secrets.token_hex(12)}",
            "created": int(time.time()),
            "model": appliance.name,
        }
        # The tokens so far, by each choice's index.
        self._read: dict[int, int] = {}
        self._written: dict[int, int] = {}

    @abstractmethod
    def _chunks(self, index: int, event: Event) -> Iterable[Sent]: ...

    @abstractmethod
    def _choice(self, index: int, reply: Reply) -> Json: ...

    def write(self, index: int, event: Event) -> Iterable[Sent]:
        match event:
            case Progress(stage="prefill"):
                self._read[index] = event.total
            case Delta():
                self._written[index] = event.returned_tokens
            case Reply(stats=stats):
                self._read[index], self._written[index] = stats.prompt_tokens, stats.returned_tokens
        return self._chunks(index, event)

    def closing(self, replies: list[Reply]) -> Iterator[Sent]:
        if self._with_usage:
            totals = {"choices": [], "usage": self._usage(replies)}
            yield Sent({"object": self.chunk_object, **self._heading, **totals})
        yield DONE

    def whole(self, replies: list[Reply]) -> Json:
        choices = [
            {"index": index, **self._choice(index, reply), "finish_reason": reply.finish_reason}
            | ({"stats": self._order.stats(reply.stats)} if len(replies) > 1 else {})
            for index, reply in enumerate(replies)
        ]
        totals = {"usage": self._usage(replies), "stats": self._order.stats(replies[0].stats)}
        return {"object": self.whole_object, **self._heading, "choices": choices, **totals}

    def failure(self, refusal: Refusal) -> Iterable[Sent]:
        return Sent(OpenAiError.spell(refusal)), DONE

    def _chunk(self, index: int, fields: Json, **beside: Any) -> Sent:
        choice = {"index": index, "logprobs": None, "finish_reason": None} | fields
        chunk = {"object": self.chunk_object, **self._heading, "choices": [choice], **beside}
        if self._with_usage:
            so_far = _counts(self._read.get(index, 0), self._written.get(index, 0))
            chunk["usage"] = so_far if self._continuous_usage else None
        return Sent(chunk)

    def _usage(self, replies: list[Reply]) -> Json:
        """A prompt counts once, however many choices it has."""
        every = [reply.stats for reply in replies]
        prompts = every[:: self._order.choices]
        read = sum(stats.prompt_tokens for stats in prompts)
        cached = sum(stats.cached_tokens for stats in prompts)
        thought = sum(stats.thinking_tokens for stats in every)
        return _counts(read, sum(stats.returned_tokens for stats in every)) | {
            "prompt_tokens_details": {"cached_tokens": cached},
            "completion_tokens_details": {"reasoning_tokens": thought},
        }


def _counts(read: int, written: int) -> Json:
    return {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}
