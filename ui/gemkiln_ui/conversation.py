"""One tab's conversation, as the model reads it and as the page shows it."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

Message = dict[str, Any]


def as_text(text: str, style: str = "typed") -> str:
    """Markup that shows `text` as it is, with no Markdown or HTML of its own."""
    escaped = re.sub(r"[^\w ]|_", lambda match: f"&#{ord(match[0])};", text)
    return f'<span class="{style}">{escaped}</span>'


@dataclass
class Exchange:
    question: str
    pictures: list[str]
    answer: str = ""
    thinking: str = ""
    draft: str = ""
    # Set while the reply runs; ends its work.
    cancel: Callable[[], None] | None = None

    def end(self) -> None:
        cancel, self.cancel, self.draft = self.cancel, None, ""
        if cancel:
            cancel()

    def request(self) -> Message:
        parts = [{"type": "image", "image": path} for path in self.pictures]
        return {"role": "user", "content": [*parts, {"type": "text", "text": self.question}]}

    def shown(self) -> Iterator[Message]:
        for path in self.pictures:
            yield {"role": "user", "content": {"path": path}}
        if self.question:
            yield {"role": "user", "content": as_text(self.question)}
        if self.thinking:
            folded = {
                "title": "Thinking",
                "status": "pending" if self.cancel and not self.answer else "done",
            }
            yield {"role": "assistant", "content": as_text(self.thinking), "metadata": folded}
        if self.answer:
            yield {"role": "assistant", "content": self.answer}
        if self.draft:  # apart from the answer, which may end inside a code block
            yield {"role": "assistant", "content": as_text(self.draft, "draft")}


@dataclass
class Conversation:
    exchanges: list[Exchange] = field(default_factory=list)

    def is_answering(self, exchange: Exchange) -> bool:
        return any(e.cancel and e.request() == exchange.request() for e in self.exchanges)

    def stop(self) -> None:
        for exchange in self.exchanges:
            exchange.end()

    def messages(self, next_exchange: Exchange) -> list[Message]:
        past = [
            message
            for exchange in self.exchanges
            for message in (exchange.request(), {"role": "assistant", "content": exchange.answer})
        ]
        return [*past, next_exchange.request()]

    def shown(self) -> list[Message]:
        return [message for exchange in self.exchanges for message in exchange.shown()]
