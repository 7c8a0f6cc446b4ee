"""A conversation is a tree of messages, so that an edit or a retry loses nothing."""

from dataclasses import dataclass
from typing import Any, Literal

from pydantic import BaseModel

Json = dict[str, Any]
# A reply that is `running` with no process at work on it was interrupted.
State = Literal["running", "done", "length", "stopped", "failed", "edited"]


class StoredFile(BaseModel, frozen=True):
    """A stored file, and how a message shows it to the model."""

    digest: str
    name: str
    image_tokens: int = 280
    strip_tokens: int | None = None
    # What that came to when it was sent. A text has no views.
    views: int = 0
    tokens: int = 0


class Call(BaseModel):
    id: str
    name: str
    arguments: Any
    result: str | None = None


class Message(BaseModel):
    id: int = 0
    conversation: str = ""
    parent: int | None = None
    role: Literal["user", "assistant"]
    text: str = ""
    thinking: str = ""
    files: list[StoredFile] = []
    calls: list[Call] = []
    state: State = "done"
    error: str = ""
    model: str = ""
    stats: Json | None = None
    created: float = 0


class StoredStep(BaseModel):
    """A Step with its draft spelled out, so that it can be replayed without its model."""

    canvas_index: int
    step: int
    retry: bool
    temperature: float
    pieces: list[str]
    entropy: list[float]
    accepted: list[bool]


@dataclass(frozen=True)
class StepSummary:
    canvas_index: int
    step: int
    mean_entropy: float
    accepted_share: float


@dataclass(frozen=True)
class Listing:
    id: str
    title: str
    updated: float
    # The message in which a search found its words, if not in the title.
    found_in: str | None


@dataclass(frozen=True)
class Conversation:
    """`leaf` is the last message of the branch that is shown."""

    id: str
    title: str
    settings: Json
    leaf: int | None
    created: float
    messages: dict[int, Message]

    def thread(self, last: int | None) -> list[Message]:
        path = []
        while last is not None:
            path.append(message := self.messages[last])
            last = message.parent
        return path[::-1]

    def children(self, parent: int | None) -> list[int]:
        return [message.id for message in self.messages.values() if message.parent == parent]

    def newest_leaf(self, start: int) -> int:
        """A child is always younger than its parent, so one pass finds every descendant."""
        below = {start}
        for message in self.messages.values():
            if message.parent in below:
                below.add(message.id)
        return max(below)
