"""The chat-format seam: all that `chat/` knows of how a model spells turns, thoughts and calls."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import ClassVar

from gemkiln.bundle.model import Model
from gemkiln.bundle.vocabulary import Vocabulary
from gemkiln.schemas.values import Json


@dataclass(frozen=True, kw_only=True)
class Markers:
    """A chat format's special tokens, as they are spelled. A small tokenizer may lack some."""

    # Each of these ends a reply.
    ends: tuple[str, ...]
    turn_open: str
    turn_close: str
    thought_open: str
    thought_close: str
    # The plain text that follows `thought_open`, and is no part of the thought.
    thought_label: str
    call_open: str
    call_close: str
    # What stands on both sides of a string in a call, if anything does.
    string_quote: str | None
    # Whether line breaks stand around thoughts and calls, which are no part of any text.
    padded: bool = False
    # Every special token of the format, those above included.
    all: tuple[str, ...]


@dataclass(frozen=True)
class Call:
    name: str
    arguments: Json

    def in_message(self, *identity: int) -> Json:
        """In OpenAI's shape. The id follows from `identity`, so that a seed repeats it."""
        digest = hashlib.sha256(repr((identity, self)).encode()).hexdigest()
        function = {"name": self.name, "arguments": self.arguments}
        return {"id": f"call_{digest[:24]}", "type": "function", "function": function}


@dataclass(frozen=True)
class CallRules:
    """Lark rules that define `call`, the text between a call's markers."""

    lines: list[str]
    # The tools whose parameters they enforce only in part.
    loose: Collection[str]


class ChatFormat(ABC):
    """One format, with one model's tokenizer."""

    markers: ClassVar[Markers]

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.vocabulary = vocabulary

    def token(self, marker: str | None) -> int | None:
        return self.vocabulary.markers.get(marker or "")

    @property
    def can_think(self) -> bool:
        return bool(self.thought_opening())

    @property
    def can_call(self) -> bool:
        return self.token(self.markers.call_open) is not None

    def require_abilities(self, *, thinking: bool, tools: bool) -> None:  # noqa: B027
        """Refuses what the template would drop without a word."""

    def ending(self, model: Model) -> Model:
        """The model with this format's end markers among its end tokens. Fine-tunes often list
        only the end of text, and their replies would run on into invented turns.
        """
        own = (token for token in map(self.token, self.markers.ends) if token is not None)
        tokens = model.tokens.model_copy(
            update={"end": (*dict.fromkeys([*model.tokens.end, *own]),)}
        )
        return model.model_copy(update={"tokens": tokens})

    @classmethod
    def mended_template(cls, source: str) -> str:
        """The chat template with known faults fixed. It must render the same text."""
        return source

    def render(self, messages: list[Json], template: Callable[[list[Json]], str]) -> str:
        """The prompt. A format may rearrange messages that its template would render wrongly."""
        return template(messages)

    def declaration(self, tool: Json) -> Json:
        """A tool's definition, in the form that the template shows in full."""
        return tool

    @abstractmethod
    def parse_call(self, parts: Sequence[str], tools: Sequence[Json]) -> Call | None:
        """`parts` is the text between a call's markers, cut at each `string_quote`."""

    @abstractmethod
    def call_rules(self, parameters: Mapping[str, Json], strict: Collection[str]) -> CallRules:
        """For these tools' names and schemas. One that is `strict` is enforced whole or refused."""

    def call_heads(self, names: Sequence[str]) -> list[str]:
        """Texts that can only be the beginning of a call of these tools, marker or not."""
        return []

    def ends_in_thought(self, prompt: Sequence[int]) -> bool:
        """Whether the template has opened a thought itself, as Gemma's does after a tool result."""
        opening, closing = map(self.token, (self.markers.thought_open, self.markers.thought_close))
        ends = {opening, closing, self.token(self.markers.turn_open)}  # no thought spans turns
        last = next((token for token in reversed(prompt) if token in ends), None)
        return last is not None and last == opening

    def ends_after_thought(self, prompt: Sequence[int]) -> bool:
        """Whether the template has closed a thought itself, as Qwen's does with thinking off."""
        ending = self.thought_closing()[-1 - len(self._padding("\n\n")) :]
        return bool(ending) and list(prompt[-len(ending) :]) == ending

    def thought_closing(self) -> list[int]:
        """The tokens between a thought and the answer."""
        closing = self.token(self.markers.thought_close)
        return [] if closing is None else [*self._padding("\n"), closing, *self._padding("\n\n")]

    def thought_opening(self) -> list[int]:
        """The tokens that begin a thought. None do if the tokenizer cannot mark one."""
        opening, closing = map(self.token, (self.markers.thought_open, self.markers.thought_close))
        if opening is None or closing is None:
            return []
        return [opening, *self.vocabulary.encode_text(self.markers.thought_label)]

    def empty_thought(self) -> list[int]:
        opening, closing = self.thought_opening(), self.token(self.markers.thought_close)
        return [*opening, closing] if opening and closing is not None else []

    def system_end(self, prompt: list[int]) -> int:
        """Where the turn after a system turn begins, or 0 if the prompt has no system turn."""
        turn, label = self.token(self.markers.turn_open), self.vocabulary.encode_text("system")
        starts = [*islice((place for place, token in enumerate(prompt) if token == turn), 2)]
        is_system = len(starts) > 1 and prompt[starts[0] + 1 :][: len(label)] == label
        return starts[1] if is_system else 0

    def _padding(self, breaks: str) -> list[int]:
        return self.vocabulary.encode_text(breaks) if self.markers.padded else []
