"""Collects a reply from its tokens, and decides where it ends."""

from collections.abc import Collection, Iterable, Sequence
from functools import partial
from typing import Any

from gemkiln.chat.reply.channels import ChannelSplitter, Piece, PlainText
from gemkiln.chat.reply.logprobs import Logprobs
from gemkiln.events import Delta, FinishReason
from gemkiln.families.chat_format import Call


class ReplyWriter:
    def __init__(
        self,
        splitter: ChannelSplitter | PlainText,
        end_tokens: Collection[int],
        stop_strings: Sequence[str],
        limit: int,
        logprobs: Logprobs | None = None,
    ) -> None:
        self.logprobs = logprobs
        self._splitter = splitter
        self._end_tokens = end_tokens
        self._stop_strings = stop_strings
        self._longest_stop = max(map(len, stop_strings), default=0)
        self._limit = limit
        self._sent_text = self._sent_thinking = 0
        self.token_ids: list[int] = []
        self.text = self.thinking = ""
        self.finish_reason: FinishReason | None = None
        self.stop_string: str | None = None
        self.thinking_tokens = 0

    @property
    def calls(self) -> list[Call]:
        return self._splitter.calls

    @property
    def is_blank(self) -> bool:
        """The model ended its turn without having said anything."""
        ended = bool(self.token_ids) and self.token_ids[-1] in self._end_tokens
        return ended and not (self.text.strip() or self.thinking.strip() or self.calls)

    def extend(self, tokens: Iterable[int], logits: Iterable[Any]) -> list[Delta]:
        """Takes tokens up to the reply's end, and returns what has become final.

        Each token's `logits` are read only for log probabilities.
        """
        rows = iter(logits)
        for token in tokens:
            if self.logprobs:
                self.logprobs.score(token, next(rows))
            self._push(token)
            if self.finish_reason:
                break
        final = len(self.text) - (0 if self.finish_reason else self._possible_stop())
        thinking, text = self.thinking[self._sent_thinking :], self.text[self._sent_text : final]
        self._sent_thinking, self._sent_text = len(self.thinking), final
        logprobs = self.logprobs.send(final) if self.logprobs else ()
        new = partial(Delta, returned_tokens=len(self.token_ids))
        deltas = new(thinking=thinking), new(text=text, logprobs=logprobs)
        return [delta for delta in deltas if delta.text or delta.thinking or delta.logprobs]

    def _push(self, token: int) -> None:
        self.token_ids.append(token)
        ended = token in self._end_tokens
        if not ended:
            self._append(self._splitter.push(token))
        if not self.finish_reason and (ended or len(self.token_ids) == self._limit):
            self.finish_reason = "stop" if ended else "length"
            self._append(self._splitter.finish(cut_off=not ended))
        if self.finish_reason == "stop" and self.calls:
            self.finish_reason = "tool_calls"

    def _append(self, piece: Piece) -> None:
        channel, text = piece
        if self.logprobs and text:
            self.logprobs.place(text if channel == "text" else "", len(self.text))
        if channel == "thinking":
            self.thinking += text
            self.thinking_tokens += bool(text)
            return
        searched = max(0, len(self.text) - self._longest_stop)
        self.text += text
        found = [(at, s) for s in self._stop_strings if (at := self.text.find(s, searched)) >= 0]
        if found:
            end, self.stop_string = min(found)
            self.text, self.finish_reason = self.text[:end], "stop"

    def _possible_stop(self) -> int:
        """The length of the text's end that may yet turn out to begin a stop string."""
        for length in range(min(self._longest_stop, len(self.text)), 0, -1):
            if any(stop.startswith(self.text[-length:]) for stop in self._stop_strings):
                return length
        return 0
