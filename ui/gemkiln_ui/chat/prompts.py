"""A branch of a conversation as the messages that the model reads."""

import threading
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain
from typing import Any, NamedTuple

from cachetools import LRUCache

from gemkiln import Appliance
from gemkiln.chat.prompt.overflow import tokens_to_drop
from gemkiln_ui.chat.files import Files
from gemkiln_ui.history.records import Conversation, Json, Message
from gemkiln_ui.history.store import ConversationStore

NO_RESULT = "The user gave no result for this call."
# A template renders an exchange differently once another message of the user's follows it.
NEXT_MESSAGE = {"role": "user", "content": "?"}
REMEMBERED_EXCHANGES = 20_000


@dataclass(frozen=True)
class Thread:
    """What a reply answers. `current` begins with the user's last message, and may be unsaved.

    `earlier` holds the ids of each exchange before that, in `conversation`.
    """

    conversation: Conversation | None
    earlier: list[list[int]]
    current: list[Message]
    # A reply that is to be continued.
    begun: Message | None = None


class Size(NamedTuple):
    tokens: int
    turns: int


@dataclass(frozen=True)
class Fit:
    """A prompt's tokens with every exchange, and without the oldest ones that must go."""

    tokens: int
    kept_tokens: int
    dropped_exchanges: int
    dropped_turns: int


class Prompts:
    """Each exchange is counted once, so the cost of a key or a reply does not grow with them."""

    def __init__(self, store: ConversationStore, files: Files) -> None:
        self._store, self._files = store, files
        self._sizes: LRUCache[object, Size] = LRUCache(REMEMBERED_EXCHANGES)
        self._counting = threading.Lock()

    def fit(
        self, appliance: Appliance, thread: Thread, system: str, options: dict[str, Any]
    ) -> Fit:
        """The exchanges that go are those that the `truncate` option would drop."""
        sizes = [self._size(appliance, thread, exchange) for exchange in thread.earlier]
        tokens = appliance.count_tokens(self.messages(thread, system, len(sizes)), **options)
        tokens += sum(size.tokens for size in sizes)
        to_drop = tokens_to_drop(tokens, options.get("max_tokens"), appliance.context)
        dropped = lost = 0
        while lost < to_drop and dropped < len(sizes):
            lost, dropped = lost + sizes[dropped].tokens, dropped + 1
        return Fit(tokens, tokens - lost, dropped, sum(size.turns for size in sizes[:dropped]))

    def messages(self, thread: Thread, system: str, dropped_exchanges: int) -> list[Json]:
        opening = [{"role": "system", "content": system}] if system.strip() else []
        kept = self._store.messages(chain(*thread.earlier[dropped_exchanges:]))
        begun = [_with_thought(thread.begun)] if thread.begun else []
        return [*opening, *self._turns([*kept, *thread.current]), *begun]

    def _size(self, appliance: Appliance, thread: Thread, exchange: list[int]) -> Size:
        key = appliance.folder, exchange[-1]
        with self._counting:
            if size := self._sizes.get(key):
                return size
            turns = [*self._turns(self._store.messages(exchange))]
            tokens = appliance.count_tokens([*turns, NEXT_MESSAGE])
            size = Size(tokens - appliance.count_tokens([NEXT_MESSAGE]), len(turns))
            # Only a reply that nothing follows can still be continued or given results.
            if thread.conversation and thread.conversation.children(exchange[-1]):
                self._sizes[key] = size
            return size

    def _turns(self, messages: list[Message]) -> Iterator[Json]:
        for message in messages:
            if message.role == "user":
                parts = [{"type": "file", "file": self._files.attached(f)} for f in message.files]
                yield {"role": "user", "content": [*parts, {"type": "text", "text": message.text}]}
            elif message.calls:
                yield from _calls_and_results(message)
            elif message.text.strip():  # an empty turn would teach the model to give another
                yield {"role": "assistant", "content": message.text}


def _with_thought(reply: Message) -> Json:
    return {"role": "assistant", "content": reply.text, "reasoning_content": reply.thinking}


def _calls_and_results(reply: Message) -> Iterator[Json]:
    calls = [
        {"id": c.id, "type": "function", "function": {"name": c.name, "arguments": c.arguments}}
        for c in reply.calls
    ]
    yield _with_thought(reply) | {"tool_calls": calls}
    for call in reply.calls:
        result = NO_RESULT if call.result is None else call.result
        yield {"role": "tool", "tool_call_id": call.id, "content": result}
