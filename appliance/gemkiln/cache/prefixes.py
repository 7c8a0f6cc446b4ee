"""Remembers the state of encoded prompts, for later ones that begin the same way."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from gemkiln.bundle.contract import NO_PAGE
from gemkiln.cache.paged_keys import REWIND_TOKENS
from gemkiln.cache.pool import PagePool
from gemkiln.cache.sequence import SequenceState

# One for each position: a token's id, or for a soft token its picture's fingerprint. Two prompts
# that part in a picture therefore part at its beginning.
Keys = NDArray[np.int64]

# Where a prefix ends: where several prompts part, such as after a system turn; at the end of a
# prompt; or in a reply, which the next prompt may or may not spell as the model wrote it.
Role = Literal["shared", "prompt", "reply"]


@dataclass(eq=False)
class Prefix:
    keys: Keys
    state: SequenceState
    role: Role
    # The tokens that it added to what the cache could already serve.
    added: int
    # The tokens that its loss is taken to cost. The newest prompt of a conversation stands for the
    # whole conversation, and an earlier one only for what it added.
    cost: int
    last_used: int


@dataclass(frozen=True)
class Match:
    """`state` holds what can be reused. `common` is longer where a prompt shared more with an
    earlier one, but the sliding pages for that point had been freed.
    """

    state: SequenceState
    common: int


class PrefixCache:
    """It lives in the pages that running requests leave. The prefix with the least cost for its
    age goes first, and age is counted in requests.
    """

    def __init__(self, pool: PagePool, empty: Callable[[], SequenceState], most: int) -> None:
        """It keeps at `most` so many prefixes, since a lookup compares a prompt with each."""
        self._pool, self._empty, self._most = pool, empty, most
        self.prefixes: list[Prefix] = []
        self._requests = 0
        pool.reclaim = self._reclaim

    def match(self, keys: Keys) -> Match:
        """The caller owns the state, and releases it."""
        lengths = self._common_lengths(keys)
        best, served = _best(lengths)
        for prefix, length in lengths.items():
            if prefix is best or (prefix.role == "shared" and length == len(prefix.keys)):
                prefix.last_used = self._requests
        common = max((n for prefix, n in lengths.items() if prefix.role != "reply"), default=0)
        return Match(best.state.fork(served, running=True) if best else self._empty(), common)

    def count_request(self) -> None:
        self._requests += 1

    def remember(self, keys: Keys, state: SequenceState, role: Role) -> None:
        if not len(keys) or state.resume_point(len(keys)) < len(keys):
            return
        lengths = self._common_lengths(keys)
        best, served = _best(lengths)
        if best:
            best.last_used = self._requests
        if best and served == len(best.keys) == len(keys):
            if role == "reply" or best.role in (role, "shared"):
                return
            self._forget(best)  # it comes back in its new role
            del lengths[best]
            served -= best.added
        keys, shared = keys.copy(), 0
        for prefix, length in lengths.items():
            if length == len(prefix.keys):
                prefix.keys = keys[:length]  # so that a conversation's keys are stored once
                shared = max(shared, length * (prefix.role == "shared"))
            if role == prefix.role == "prompt" and length >= len(prefix.keys) - REWIND_TOKENS:
                prefix.cost = prefix.added
        added = len(keys) - served
        cost = len(keys) - shared if role == "prompt" else added
        fork = state.fork(len(keys), running=False)
        self.prefixes.append(Prefix(keys, fork, role, added, cost, self._requests))
        if len(self.prefixes) > self._most:
            self._forget(min(self.prefixes, key=self._worth))

    def _common_lengths(self, keys: Keys) -> dict[Prefix, int]:
        return {prefix: common_length(prefix.keys, keys) for prefix in self.prefixes}

    def _worth(self, prefix: Prefix) -> float:
        return prefix.cost / (1 + self._requests - prefix.last_used)

    def _reclaim(self, kind: str) -> bool:
        """A prefix whose pages are all in use is kept, since forgetting it would free nothing."""
        users = self._pool.users[kind]
        for prefix in sorted(self.prefixes, key=self._worth):
            pages = reversed(prefix.state.pages(kind))
            if any(page != NO_PAGE and not users[page] for page in pages):
                self._forget(prefix)
                return True
        return False

    def _forget(self, prefix: Prefix) -> None:
        self.prefixes.remove(prefix)
        prefix.state.release()


def common_length(one: Keys, other: Keys) -> int:
    """Most pairs differ early, so it compares in blocks that grow."""
    length, start = min(len(one), len(other)), 0
    while start < length:
        end = min(length, 1024 + 8 * start)
        differing = one[start:end] != other[start:end]
        if differing[first := int(differing.argmax())]:
            return start + first
        start = end
    return length


def _best(lengths: dict[Prefix, int]) -> tuple[Prefix | None, int]:
    """The prefix that serves the most, and how much. The shortest wins a tie, so that a use keeps
    no more pages alive than it needed.
    """
    best, served = None, 0
    for prefix in sorted(lengths, key=lambda prefix: len(prefix.keys)):
        if lengths[prefix] > served and (n := prefix.state.resume_point(lengths[prefix])) > served:
            best, served = prefix, n
    return best, served
