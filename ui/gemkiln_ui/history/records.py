"""A conversation is a tree of messages, so that an edit or a retry loses nothing."""

from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

from pydantic import BaseModel

from gemkiln import RequestError

Json = dict[str, Any]
# A reply that is `running` with no server at work on it was interrupted.
State = Literal["running", "done", "length", "stopped", "failed", "edited"]


class GoneError(RequestError):
    """What a tab refers to has been deleted since."""


class StoredFile(BaseModel, frozen=True):
    """A stored file, and how a message shows it to the model."""

    digest: str
    name: str
    image_tokens: int = 280
    strip_tokens: int | None = None
    # As the user named it. None leaves it to detection.
    encoding: str | None = None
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
    # The server that last wrote this reply.
    writer: str = ""
    # Whether its last step is the draft of a canvas that has not become text.
    has_draft: bool = False
    # What has been generated and how long that took, which a stopped reply has no `stats` to say.
    tokens: int = 0
    seconds: float = 0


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
    # The message that holds most of a search's words, if any holds one.
    match: int | None
    match_text: str | None


@dataclass(frozen=True)
class Node:
    """A message's place in its tree. Of two leaves, the higher `shown` was on screen later."""

    parent: int | None
    role: str
    shown: int


@dataclass(frozen=True)
class Conversation:
    """Its tree, without the messages' contents. `leaf` ends the branch that is shown."""

    id: str
    title: str
    settings: Json
    leaf: int | None
    created: float
    nodes: dict[int, Node]

    def thread(self, last: int | None) -> list[int]:
        path = []
        while last is not None:
            path.append(last)
            last = self.nodes[last].parent
        return path[::-1]

    def exchanges(self, last: int | None) -> list[list[int]]:
        """A thread, cut before each of the user's messages."""
        exchanges: list[list[int]] = []
        for message in self.thread(last):
            if self.nodes[message].role == "user":
                exchanges.append([])
            exchanges[-1].append(message)
        return exchanges

    def children(self, parent: int | None) -> list[int]:
        return self._children.get(parent, [])

    def last_shown_leaf(self, start: int) -> int:
        """A child is always younger than its parent, so one pass finds every descendant."""
        below = {start}
        for message, node in self.nodes.items():
            if node.parent in below:
                below.add(message)
        leaves = [message for message in below if not self.children(message)]
        return max(leaves, key=lambda leaf: (self.nodes[leaf].shown, leaf))

    @cached_property
    def _children(self) -> dict[int | None, list[int]]:
        children = defaultdict(list)
        for message, node in self.nodes.items():
            children[node.parent].append(message)
        return children
