"""Splits generated tokens into thinking and text, one token at a time."""

import codecs
from typing import Literal

from gemkiln.prompt.vocabulary import Vocabulary

OPEN, CLOSE, LABEL = "<|channel>", "<channel|>", "thought\n"

Channel = Literal["text", "thinking"]
Piece = tuple[Channel, str]


class ChannelSplitter:
    """With thinking off, a thought is held back: if the model never closes it, it is the answer."""

    def __init__(self, vocabulary: Vocabulary, *, thinking: bool) -> None:
        self._vocabulary = vocabulary
        self._thinking = thinking
        self._characters = codecs.getincrementaldecoder("utf-8")("replace")
        self._state: Literal["text", "label", "thought"] = "text"
        self._held = ""

    def push(self, token: int) -> Piece:
        if token == self._vocabulary.markers.get(OPEN):
            self._characters.reset()
            if self._state == "text":
                self._state = "label"
            return "text", ""
        if token == self._vocabulary.markers.get(CLOSE):
            self._characters.reset()
            return "thinking", self._leave_thought()
        text = self._characters.decode(self._vocabulary.token_bytes(token))
        if self._state == "text":
            return "text", text
        self._held += text
        if self._state == "label" and (self._held == LABEL or not LABEL.startswith(self._held)):
            self._state, self._held = "thought", self._held.removeprefix(LABEL)
        if self._state == "thought" and self._thinking:
            thought, self._held = self._held, ""
            return "thinking", thought
        return "thinking", ""

    def finish(self) -> Piece:
        """Bytes of an unfinished character are dropped."""
        return "thinking" if self._thinking else "text", self._leave_thought()

    def _leave_thought(self) -> str:
        held = self._held if self._state == "thought" else ""
        self._state, self._held = "text", ""
        return held
