"""Splits generated tokens into thinking, text and tool calls, one token at a time."""

import codecs
from collections.abc import Sequence
from typing import Literal

from gemkiln.bundle.vocabulary import Vocabulary
from gemkiln.families.gemma.call_parser import Call, parse_call

OPEN, CLOSE, LABEL = "<|channel>", "<channel|>", "thought\n"
OPEN_CALL, CLOSE_CALL, QUOTE = "<|tool_call>", "<tool_call|>", '<|"|>'

Channel = Literal["text", "thinking"]
Piece = tuple[Channel, str]


def ends_in_thought(prompt: Sequence[int], vocabulary: Vocabulary) -> bool:
    """After a tool's result, the template opens the thought itself."""
    edges = {vocabulary.markers.get(marker): marker for marker in (OPEN, CLOSE)}
    return next(filter(None, map(edges.get, reversed(prompt))), None) == OPEN


class ChannelSplitter:
    """With thinking off, a thought is held back: if the model never closes it, it is the answer."""

    def __init__(
        self, vocabulary: Vocabulary, prompt: Sequence[int], *, thinking: bool, tools: bool
    ) -> None:
        self._vocabulary = vocabulary
        self._thinking = thinking
        heeded = (OPEN, CLOSE, *((OPEN_CALL, CLOSE_CALL, QUOTE) if tools else ()))
        self._markers = {vocabulary.markers.get(marker): marker for marker in heeded}
        self._characters = codecs.getincrementaldecoder("utf-8")("replace")
        opened = ends_in_thought(prompt, vocabulary)
        self._state: Literal["text", "label", "thought"] = "thought" if opened else "text"
        self._held = ""
        # The call being written, cut at its quotes, so that every second part is a string.
        self._call: list[str] | None = None
        self.calls: list[Call] = []

    def push(self, token: int) -> Piece:
        if marker := self._markers.get(token):
            self._characters.reset()
            return self._obey(marker)
        text = self._characters.decode(self._vocabulary.token_bytes(token))
        if self._call is not None:
            self._call[-1] += text
            return "text", ""
        if self._state == "text":
            return "text", text
        self._held += text
        if self._state == "label" and (self._held == LABEL or not LABEL.startswith(self._held)):
            self._state, self._held = "thought", self._held.removeprefix(LABEL)
        if self._state == "thought" and self._thinking:
            thought, self._held = self._held, ""
            return "thinking", thought
        return "thinking", ""

    def finish(self, *, cut_off: bool) -> Piece:
        """Bytes of an unfinished character are dropped, and so is a call that was cut off."""
        if self._call is not None and not cut_off:
            return self._leave_call()
        return "thinking" if self._thinking else "text", self._leave_thought()

    def _obey(self, marker: str) -> Piece:
        if marker == QUOTE:
            if self._call is not None:
                self._call.append("")
        elif self._call is not None:  # any other marker ends a call
            left = self._leave_call()
            self._obey(marker)
            return left
        elif marker == OPEN and self._state == "text":
            self._state = "label"
        elif marker in (CLOSE, OPEN_CALL):
            self._call = [""] if marker == OPEN_CALL else None
            return "thinking", self._leave_thought()
        return "text", ""

    def _leave_call(self) -> Piece:
        """A call that does not parse is shown as text, and not lost."""
        parts, self._call = self._call or [], None
        if call := parse_call(parts):
            self.calls.append(call)
            return "text", ""
        return "text", '"'.join(parts)

    def _leave_thought(self) -> str:
        held = self._held if self._state == "thought" else ""
        self._state, self._held = "text", ""
        return held
