"""Notices a call whose opening marker the model has left out."""

from collections.abc import Sequence
from typing import Self

from gemkiln.families.chat_format import ChatFormat
from gemkiln.options import Options

# Blanks that may stand before a call.
MOST_BLANKS = 4


class BareCalls:
    """Passes tokens on, and puts the marker before a bare call of a declared tool.

    A bare call must begin the answer, or follow another call. Anywhere else it is the model's
    prose. Tokens that may yet turn out to begin one are held back.
    """

    def __init__(self, chat_format: ChatFormat, heads: Sequence[str], *, at_start: bool) -> None:
        self._vocabulary, markers = chat_format.vocabulary, chat_format.markers
        self._opening = chat_format.token(markers.call_open)
        self._starts = set(map(chat_format.token, (markers.thought_close, markers.call_close)))
        self._heads = tuple(head.encode() for head in heads)
        # None where no bare call can begin.
        self._held: tuple[int, ...] | None = () if at_start else None

    @classmethod
    def of_reply(cls, chat_format: ChatFormat, options: Options, prompt: Sequence[int]) -> Self:
        tools = () if options.tool_choice == "none" else options.tools
        heads = chat_format.call_heads([tool["function"]["name"] for tool in tools])
        begun = options.continue_final_message or chat_format.ends_in_thought(prompt)
        return cls(chat_format, heads, at_start=not begun)

    def push(self, token: int) -> list[int]:
        """The tokens that need no longer be held back, with the marker before a bare call."""
        watching, tokens = self._held is not None, [*self.release(), token]
        if token in self._starts:
            self._held = ()
        elif watching and self._heads and self._opening is not None:
            spelled = list(map(self._vocabulary.token_bytes, tokens))
            written = b"".join(spelled)
            text = written.lstrip(b" \n")
            if all(spelled) and len(written) - len(text) <= MOST_BLANKS:
                if text.startswith(self._heads):
                    return [self._opening, *tokens]
                if any(head.startswith(text) for head in self._heads):
                    self._held = tuple(tokens)
                    return []
        return tokens

    def release(self) -> list[int]:
        held, self._held = self._held or (), None
        return list(held)
