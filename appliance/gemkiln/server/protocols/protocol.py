"""What a protocol is made of: a `Body` to validate, an `Order` that translates it for the Python
API, and a `Writer` that spells the reply. Access, limits, defaults and streaming are the server's.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any, ClassVar, Generic, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, create_model

from gemkiln.api.appliance import Appliance
from gemkiln.events import Event, Reply, Stats
from gemkiln.options import CHAT_OPTIONS, Options
from gemkiln.server.errors import ErrorShape, OpenAiError, Refusal, invalid_body
from gemkiln.server.protocols.tolerance import sort_fields, tidied

Json = dict[str, Any]


class Body(BaseModel):
    """Fields that it does not declare are kept for `tolerance.sort_fields`."""

    model_config = ConfigDict(strict=True, extra="allow")

    model: str | None = None

    @classmethod
    def read(cls, given: Any) -> Self:
        fields = tidied(given) if isinstance(given, dict) else given
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            raise invalid_body(fields, error) from None


def with_options(names: Iterable[str]) -> Any:
    """A body with a field for each option. The Python API checks their limits."""
    fields: dict[str, Any] = {
        field_name: (
            field.annotation | None,
            Field(None, alias=field.alias, description=field.description),
        )
        for field_name, field in Options.model_fields.items()
        if (field.alias or field_name) in names and field.annotation
    }
    return create_model("OptionsBody", __base__=Body, **fields)


AnyBody = TypeVar("AnyBody", bound=Body)


class Order(Generic[AnyBody]):
    """A request in the Python API's terms. A subclass fills it from the body as it is built.

    No prompt may hold a path: a picture is a data URL, or it is refused.
    """

    # The options that the call takes.
    allowed: ClassVar[tuple[str, ...]] = CHAT_OPTIONS
    # The body's fields that the subclass translates. The rest are options, or are sorted out.
    own_fields: ClassVar[tuple[str, ...]] = ()
    # The field to name when a prompt does not fit the context.
    prompt_field: ClassVar[str] = "messages"

    def __init__(self, body: AnyBody) -> None:
        self.body = body
        self.prompts: list[Any] = []
        # What has no effect here, by the client's names.
        self.ignored: list[str] = []
        self.options: Json = {}
        # The client's name for each option.
        self.spellings: dict[str, str] = {}
        fields = body.model_dump(by_alias=True, exclude={"model", *self.own_fields})
        for theirs, ours, value in sort_fields(fields, self.allowed):
            if ours is None:
                self.ignored.append(theirs)
            else:
                self.set_option(ours, value, theirs)

    @property
    def content(self) -> Any:
        """All that the model is to read, for the limits on size."""
        return [self.prompts, self.options]

    @property
    def pictures(self) -> list[str]:
        """The encoded files in `content`."""
        messages = (m for prompt in self.prompts if isinstance(prompt, list) for m in prompt)
        parts = (p for m in messages if isinstance(m.get("content"), list) for p in m["content"])
        return [
            part["file"]["file_data"] if part["type"] == "file" else part["image_url"]["url"]
            for part in parts
            if part["type"] in ("file", "image_url")
        ]

    def set_option(self, name: str, value: Any, spelling: str) -> None:
        if value is None:
            return
        if self.options.setdefault(name, value) != value:
            message = f"{spelling} and {self.spellings[name]} disagree. Give one."
            raise Refusal(400, message, param=spelling)
        self.spellings.setdefault(name, spelling)

    def stats(self, stats: Stats) -> Json:
        return stats.as_json() | {"ignored": self.ignored}


@dataclass(frozen=True)
class Sent:
    """A server-sent event."""

    data: Json | str
    name: str | None = None


# Sent as a comment, which clients skip.
KEEP_ALIVE = Sent("")


class Writer(ABC):
    """Spells replies. A whole one is made of the same events as a stream, so that the two agree."""

    def opening(self) -> Iterable[Sent]:
        return ()

    @abstractmethod
    def write(self, index: int, event: Event) -> Iterable[Sent]:
        """`index` tells the replies apart, where there are several."""

    def closing(self, replies: list[Reply]) -> Iterable[Sent]:
        return ()

    @abstractmethod
    def whole(self, replies: list[Reply]) -> Json:
        """The body of a reply that is not streamed, after all its events have been written."""

    @abstractmethod
    def failure(self, refusal: Refusal) -> Iterable[Sent]:
        """The last events of a stream that has failed, whose status has been sent already."""

    def keep_alive(self) -> Sent:
        return KEEP_ALIVE


class ReplyOrder(Order[AnyBody], ABC):
    """Asks for `choices` replies to each prompt."""

    choices = 1
    streamed = False
    # The protocol's own defaults, which yield to the owner's.
    fallbacks: Mapping[str, Any] = MappingProxyType({})

    @abstractmethod
    def writer(self, appliance: Appliance) -> Writer: ...


class QueryOrder(Order[AnyBody], ABC):
    """Asks for one result, which is never streamed."""

    @abstractmethod
    async def answer(self, appliance: Appliance, options: Json) -> tuple[Json, Stats | None]:
        """The response's body, and the stats of any work that the model did."""


@dataclass(frozen=True)
class Route:
    path: str
    summary: str
    body: type[Body]
    order: Callable[[Any], ReplyOrder[Any] | QueryOrder[Any]]
    streams: bool = False
    errors: type[ErrorShape] = OpenAiError


def unreadable(where: str, expected: str) -> Refusal:
    return Refusal(400, f"{where} cannot be read. Give {expected}.", "invalid_value", where)
