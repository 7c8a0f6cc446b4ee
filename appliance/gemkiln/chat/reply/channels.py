"""Splits generated tokens into thinking, text and tool calls, one token at a time."""

import codecs
from collections.abc import Sequence
from typing import Literal

from gemkiln.bundle.vocabulary import Vocabulary
from gemkiln.chat.reply.bare_calls import BareCalls
from gemkiln.families.chat_format import Call, ChatFormat
from gemkiln.schemas.values import Json

Channel = Literal["text", "thinking"]
Piece = tuple[Channel, str]


class PlainText:
    """All is text, and markers add nothing to it."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._characters = codecs.getincrementaldecoder("utf-8")("replace")
        self.calls: list[Call] = []

    def push(self, token: int) -> Piece:
        return "text", self._characters.decode(self._vocabulary.token_bytes(token))

    def finish(self, *, cut_off: bool) -> Piece:
        return "text", ""


class Padding:
    """Drops the line breaks beside a marker. Others are held back until more text follows."""

    def __init__(self, *, is_used: bool) -> None:
        self._breaks, self._held, self._after_marker = "\n" * is_used, "", False

    def push(self, text: str) -> str:
        text = text.lstrip(self._breaks) if self._after_marker else self._held + text
        kept = text.rstrip(self._breaks)
        self._held, self._after_marker = text[len(kept) :], self._after_marker and not text
        return kept

    def mark(self) -> None:
        self._held, self._after_marker = "", True

    def release(self) -> str:
        held, self._held = self._held, ""
        return held


class ChannelSplitter:
    """With thinking off, a thought is held back: if the model never closes it, it is the answer."""

    def __init__(
        self,
        chat_format: ChatFormat,
        prompt: Sequence[int],
        *,
        thinking: bool,
        tools: Sequence[Json],
        bare_calls: BareCalls | None = None,
    ) -> None:
        self._format, self._thinking, self._tools = chat_format, thinking, tools
        self._bare_calls = bare_calls or BareCalls(chat_format, (), at_start=False)
        self._markers = markers = chat_format.markers
        heeded: list[str | None] = [markers.thought_open, markers.thought_close]
        if tools:
            heeded += [markers.call_open, markers.call_close, markers.string_quote]
        self._heeded = {chat_format.token(marker): marker for marker in heeded}
        self._characters = codecs.getincrementaldecoder("utf-8")("replace")
        self._padding = Padding(is_used=markers.padded)
        opened = chat_format.ends_in_thought(prompt)
        self._state: Literal["text", "label", "thought"] = "thought" if opened else "text"
        self._held = ""
        # The call being written, cut at its quotes, so that every second part is a string.
        self._call: list[str] | None = None
        self.calls: list[Call] = []

    def push(self, token: int) -> Piece:
        return _joined([*map(self._take, self._bare_calls.push(token))])

    def finish(self, *, cut_off: bool) -> Piece:
        """Bytes of an unfinished character are dropped, and so is a call that was cut off."""
        pieces = [*map(self._take, self._bare_calls.release())]
        pieces += [self._route(breaks)] if (breaks := self._padding.release()) else []
        return _joined([*pieces, self._last_piece(cut_off)])

    def _take(self, token: int) -> Piece:
        if marker := self._heeded.get(token):
            self._characters.reset()
            self._padding.mark()
            return self._obey(marker)
        text = self._characters.decode(self._format.vocabulary.token_bytes(token))
        if self._call is not None:
            self._call[-1] += text
            return "text", ""
        return self._route(self._padding.push(text))

    def _route(self, text: str) -> Piece:
        if self._state == "text":
            return "text", text
        self._held += text
        label = self._markers.thought_label
        if self._state == "label" and (self._held == label or not label.startswith(self._held)):
            self._state, self._held = "thought", self._held.removeprefix(label)
        if self._state == "thought" and self._thinking:
            thought, self._held = self._held, ""
            return "thinking", thought
        return "thinking", ""

    def _last_piece(self, cut_off: bool) -> Piece:
        if self._call is not None and not cut_off:
            return self._leave_call()
        return "thinking" if self._thinking else "text", self._leave_thought()

    def _obey(self, marker: str) -> Piece:
        if marker == self._markers.string_quote:
            if self._call is not None:
                self._call.append("")
        elif self._call is not None:  # any other marker ends a call
            left = self._leave_call()
            self._obey(marker)
            return left
        elif marker == self._markers.thought_open and self._state == "text":
            self._state = "label"
        elif marker in (self._markers.thought_close, self._markers.call_open):
            self._call = [""] if marker == self._markers.call_open else None
            return "thinking", self._leave_thought()
        return "text", ""

    def _leave_call(self) -> Piece:
        """A call that does not parse is shown as text, and not lost."""
        parts, self._call = self._call or [], None
        if call := self._format.parse_call(parts, self._tools):
            self.calls.append(call)
            return "text", ""
        return "text", '"'.join(parts)

    def _leave_thought(self) -> str:
        held = self._held if self._state == "thought" else ""
        self._state, self._held = "text", ""
        return held


def _joined(pieces: Sequence[Piece]) -> Piece:
    """Only a marker changes the channel, and none is held back, so those with text share one."""
    last: Channel = pieces[-1][0] if pieces else "text"
    channel = next((channel for channel, text in pieces if text), last)
    return channel, "".join(text for _, text in pieces)
