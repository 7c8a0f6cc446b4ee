"""Drafts with no model: what followed the longest earlier match in the conversation."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

from gemkiln.backends.tensors import Tensor
from gemkiln.cache.sequence import SequenceState
from gemkiln.options import MOST_DRAFTS
from gemkiln.runner.draft_planner import Acceptance
from gemkiln.runner.segments import Round

# Of matches this long, the latest is taken.
LONGEST_MATCH = 64
# The chance assumed at first that a match goes on, for lengths of 1, 2-3, 4-7, 8-15 and more.
USUAL_CHANCES = (0.1, 0.25, 0.5, 0.75, 0.95)


def longest_match(text: str) -> tuple[int, int]:
    """The end and the length of the longest earlier occurrence of an ending of `text`.

    Each search goes on backwards from the last find, so together they read the text once.
    """
    end, length = len(text), 0
    while length < LONGEST_MATCH and (start := text.rfind(text[-length - 1 :], 0, end - 1)) >= 0:
        length += 1
        end = start + length
        while length < min(end, LONGEST_MATCH) and text[end - length - 1] == text[-length - 1]:
            length += 1
    return end, length


@dataclass
class Conversation:
    """Tokens are held as characters, since `str` has a fast search."""

    text: str = ""
    guess: str = ""
    matched: int = 0
    acceptance: list[Acceptance] = field(
        default_factory=lambda: [Acceptance(usual) for usual in USUAL_CHANCES]
    )

    def extend(self, tokens: Sequence[int]) -> None:
        """The last guess is scored whether or not it was drafted, so learning costs no rows."""
        new = "".join(map(chr, tokens))
        for ahead, (guessed, written) in enumerate(zip(self.guess, new, strict=False)):
            self.after(ahead).note(hits=guessed == written, misses=guessed != written)
            if guessed != written:
                break
        self.text += new
        end, self.matched = longest_match(self.text)
        # A match that runs up to the end is a loop, which is taken to go on.
        self.guess = (self.text[end : end + MOST_DRAFTS] * MOST_DRAFTS)[:MOST_DRAFTS]

    def after(self, ahead: int) -> Acceptance:
        """For the match once `ahead` guesses have lengthened it."""
        return self.acceptance[min((self.matched + ahead).bit_length(), len(USUAL_CHANCES)) - 1]


class LookupDrafter:
    def __init__(self) -> None:
        self._conversations: WeakKeyDictionary[SequenceState, Conversation] = WeakKeyDictionary()

    def forecast(self, round_: Round) -> list[float]:
        known = self._conversation(round_)
        return [known.after(n).chance for n in range(min(len(known.guess), round_.most_drafts))]

    def propose(self, rounds: Sequence[tuple[Round, int]]) -> list[list[int]]:
        return [[*map(ord, self._conversation(round_).guess[:count])] for round_, count in rounds]

    def observe(self, sequence: SequenceState, start: int, states: Tensor) -> None:
        """It reads tokens, which come with each round, a cached prefix's too."""

    def close(self) -> None:
        self._conversations.clear()

    def _conversation(self, round_: Round) -> Conversation:
        if (known := self._conversations.get(round_.sequence)) is None:
            known = self._conversations[round_.sequence] = Conversation()
        if new := round_.history[len(known.text) : round_.start + 1]:
            known.extend(new)
        return known
