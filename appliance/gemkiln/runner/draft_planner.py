"""Chooses how many drafts pay, from the acceptance and the times that it has seen.

Each draft is taken to add the same share of a plain step's time. That share is measured apart for
the drafter's drafts and for free ones, which cost only their rows in the target. A block
drafter's pass costs the same however many drafts are taken, and those are then free.
"""

from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from operator import mul
from statistics import median
from typing import NamedTuple
from weakref import WeakKeyDictionary

from gemkiln.cache.sequence import SequenceState

# What is assumed at first: the acceptance reported for Gemma 4, and a draft's share on a CPU.
USUAL_CHANCE, USUAL_SHARE = 0.7, 0.3
LEAST_SHARE = 0.01
# Likewise for a block drafter's pass.
USUAL_BLOCK_SHARE = 0.5
# What a round leaves of the evidence before it. Misses thus fade while a reply goes without
# drafts, until one is worth trying again.
KEPT = 0.97
# One batch in this many is of the kind that has gone unmeasured: plain, or with drafts.
MEASURE_EVERY = 32


class Offer(NamedTuple):
    """So many drafts are expected to give `speed` tokens in the time of a plain step."""

    speed: float
    drafts: int


def offers(chances: Sequence[float], share: float, fixed: float = 0) -> list[Offer]:
    """For each number of drafts from 0. A chance holds if the drafts before it are accepted.

    Each draft adds `share` to a plain step's time, and having any adds `fixed`.
    """
    tokens = accumulate(accumulate(chances, mul, initial=1.0))
    return [Offer(made / (1 + fixed * (n > 0) + share * n), n) for n, made in enumerate(tokens)]


@dataclass
class Acceptance:
    usual: float = USUAL_CHANCE
    hits: float = 0
    misses: float = 0

    @property
    def chance(self) -> float:
        return (self.hits + self.usual) / (self.hits + self.misses + 1)

    def note(self, hits: int, misses: int) -> None:
        self.hits, self.misses = KEPT * self.hits + hits, KEPT * self.misses + misses


@dataclass
class Trust:
    """Accepted drafts, against the number that the drafter's confidences promised."""

    accepted: float = 0
    promised: float = 0

    def corrected(self, confidence: float) -> float:
        return min(1.0, confidence * (self.accepted + 1) / (self.promised + 1))

    def note(self, confidences: Sequence[float], accepted: int) -> None:
        """The drafts after the first miss were never put to the test."""
        self.accepted = KEPT * self.accepted + accepted
        self.promised = KEPT * self.promised + sum(confidences[: accepted + 1])


@dataclass
class Times:
    """Of batches that held one same number of rounds, and nothing else."""

    plain: deque[float] = field(default_factory=lambda: deque(maxlen=4))
    # By whether the drafts were free: drafts for each round, and seconds.
    drafted: defaultdict[bool, deque[tuple[float, float]]] = field(
        default_factory=lambda: defaultdict(lambda: deque(maxlen=7))
    )
    blocks: deque[float] = field(default_factory=lambda: deque(maxlen=7))
    # Batches in a row with drafts, or if negative without. It starts so that the fourth batch has
    # no drafts, because a share cannot be measured without the time of a plain step.
    streak: int = MEASURE_EVERY - 3

    def share(self, free: bool) -> float:
        drafted = self.drafted[free]
        if not self.plain or len(drafted) < 3:  # the first ever is slow, and needs outvoting
            return USUAL_SHARE
        plain = min(self.plain)  # a disturbance only ever adds time
        return max(LEAST_SHARE, median((s / plain - 1) / drafts for drafts, s in drafted))

    @property
    def block_share(self) -> float:
        if not self.plain or len(self.blocks) < 3:
            return USUAL_BLOCK_SHARE
        return median(self.blocks) / min(self.plain)


class DraftPlanner:
    def __init__(self) -> None:
        self._acceptance: WeakKeyDictionary[SequenceState, Acceptance] = WeakKeyDictionary()
        self._of_all_replies = Acceptance()
        self._trust: WeakKeyDictionary[SequenceState, Trust] = WeakKeyDictionary()
        self._times: defaultdict[int, Times] = defaultdict(Times)

    def chance(self, sequence: SequenceState) -> float:
        """That the next of the drafter's drafts is accepted."""
        return self._acceptance_of(sequence).chance

    def best(
        self,
        chances: Sequence[float],
        rounds: int,
        other_rows: int,
        *,
        free: bool = False,
        block: bool = False,
    ) -> Offer:
        """For one of a batch's `rounds`. Beside `other_rows` of any kind, a draft matters less."""
        times = self._times[rounds]
        possible = self._offers(chances, rounds, other_rows, free=free, block=block)
        if not other_rows and times.streak >= MEASURE_EVERY:
            return possible[0]
        # A free draft that will probably miss is not worth a measurement.
        worth_trying = chances and (not free or chances[0] > 0.5)
        measures = not other_rows and times.streak <= -MEASURE_EVERY and worth_trying
        return max(possible[1:] if measures else possible, key=lambda offer: offer.speed)

    def worth_checking(
        self, sequence: SequenceState, confidences: Sequence[float], rounds: int, other_rows: int
    ) -> int:
        """How many drafts of a block that is already made. One at least, so that it learns."""
        chances = [*map(self._trust.get(sequence, Trust()).corrected, confidences)]
        possible = self._offers(chances, rounds, other_rows, free=False, block=True)
        return max(possible[1:], key=lambda offer: offer.speed).drafts

    def note_confidences(
        self, sequence: SequenceState, confidences: Sequence[float], accepted: int
    ) -> None:
        self._trust.setdefault(sequence, Trust()).note(confidences, accepted)

    def note_block(self, rounds: int, seconds: float) -> None:
        self._times[rounds].blocks.append(seconds)

    def note_round(self, sequence: SequenceState, drafted: int, accepted: int) -> None:
        self._acceptance_of(sequence).note(accepted, accepted < drafted)
        if drafted:
            self._of_all_replies.note(accepted, accepted < drafted)

    def note_batch(self, drafted: Sequence[int], seconds: float, free: bool = False) -> None:
        times = self._times[len(drafted)]
        if abs(times.streak) >= MEASURE_EVERY:  # even if a fixed number of drafts has spoilt it
            times.streak = 0
        if any(drafted):
            times.drafted[free].append((sum(drafted) / len(drafted), seconds))
            times.streak = max(times.streak, 0) + 1
        else:
            times.plain.append(seconds)
            times.streak = min(times.streak, 0) - 1

    def _acceptance_of(self, sequence: SequenceState) -> Acceptance:
        """A reply starts from the recent ones' if that is above the usual. Otherwise a pass that
        pays only at a high acceptance would seldom be tried in a short reply.
        """
        usual = max(USUAL_CHANCE, self._of_all_replies.chance)
        return self._acceptance.setdefault(sequence, Acceptance(usual))

    def _offers(
        self, chances: Sequence[float], rounds: int, other_rows: int, *, free: bool, block: bool
    ) -> list[Offer]:
        times = self._times[rounds]
        share = times.share(free or block)
        batch = 1 + other_rows * share / rounds
        return offers(chances, share / batch, block * times.block_share / batch)
