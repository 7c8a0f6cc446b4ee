"""Follows a reply that may or may not call a tool."""

from collections.abc import Sequence
from copy import copy
from itertools import takewhile

import numpy as np
from llguidance import LLMatcher
from numpy.typing import NDArray

from gemkiln.bundle.model import Model
from gemkiln.chat.grammars.guide import Guide
from gemkiln.chat.reply.bare_calls import BareCalls
from gemkiln.families.chat_format import ChatFormat


class CallGuide(Guide):
    """The grammar holds from a call's opening to its closing. Outside calls every token is
    allowed, so thoughts and text are what they would be with no guide.

    If only one call is allowed, the grammar holds on after it, and so ends the reply.
    """

    def __init__(
        self,
        matcher: LLMatcher,
        model: Model,
        chat_format: ChatFormat,
        bare_calls: BareCalls,
        *,
        several: bool,
    ) -> None:
        super().__init__(matcher, model)
        self._opening = chat_format.token(chat_format.markers.call_open)
        self._closing = chat_format.token(chat_format.markers.call_close) if several else None
        self._unused, self._unused_bare_calls = matcher, bare_calls
        self.restart()

    def take(self, tokens: Sequence[int]) -> list[int]:
        for index, token in enumerate(tokens):
            if not all(
                map(self._accepts, self._bare_calls.push(token) if self.is_free else [token])
            ):
                return list(tokens[:index])
            if token in self._end_tokens:
                break
        return list(tokens)

    def masks(self, drafts: Sequence[int]) -> NDArray[np.int32]:
        """They stop before a draft that opens or closes a call, since other rules follow it."""
        if not self.is_free:
            return super().masks(list(takewhile(lambda draft: draft != self._closing, drafts)))
        ahead = copy(self._bare_calls)
        free = list(takewhile(lambda draft: self._opening not in ahead.push(draft), drafts))
        return np.full((1 + len(free), self._words), -1, np.int32)

    def restart(self) -> None:
        self.is_free, self._bare_calls = True, copy(self._unused_bare_calls)

    def _accepts(self, token: int) -> bool:
        if self.is_free:
            if token != self._opening:
                return True
            self.is_free, self._matcher = False, self._unused.deep_copy()
        if not super().take([token]):
            return False
        if token == self._closing:
            self.is_free = True
            self._bare_calls.push(token)
        return True
