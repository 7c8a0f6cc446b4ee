"""Chooses how many drafts pay, from the acceptance and the times that it has seen.

Each draft is taken to be accepted with the same chance, and to add the same share of a plain step.
"""

from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import median
from weakref import WeakKeyDictionary

from gemkiln.cache.sequence import SequenceState

# What is assumed at first: the acceptance reported for Gemma 4, and a draft's share on a CPU.
USUAL_CHANCE, USUAL_SHARE = 0.7, 0.3
LEAST_SHARE = 0.01
# What a round leaves of the evidence before it. Misses thus fade while a reply goes without
# drafts, until one is worth trying again.
KEPT = 0.97
# One batch in this many is of the kind that has gone unmeasured: plain, or with drafts.
MEASURE_EVERY = 32


def best_count(chance: float, share: float, most: int) -> int:
    def speed(drafts: int) -> float:
        return sum(chance**n for n in range(drafts + 1)) / (1 + share * drafts)

    return max(range(most + 1), key=speed)


@dataclass
class Acceptance:
    hits: float = 0
    misses: float = 0

    @property
    def chance(self) -> float:
        return (self.hits + USUAL_CHANCE) / (self.hits + self.misses + 1)


@dataclass
class Times:
    """Of batches that held one same number of rounds, and nothing else."""

    plain: deque[float] = field(default_factory=lambda: deque(maxlen=4))
    # Drafts for each round, and seconds.
    drafted: deque[tuple[float, float]] = field(default_factory=lambda: deque(maxlen=7))
    # Batches in a row with drafts, or if negative without. The fourth is to be a plain one.
    streak: int = MEASURE_EVERY - 3

    @property
    def share(self) -> float:
        if not self.plain or len(self.drafted) < 3:  # the first ever is slow, and needs outvoting
            return USUAL_SHARE
        plain = min(self.plain)  # a disturbance only ever adds time
        return max(LEAST_SHARE, median((s / plain - 1) / drafts for drafts, s in self.drafted))


class DraftPlanner:
    def __init__(self) -> None:
        self._acceptance: WeakKeyDictionary[SequenceState, Acceptance] = WeakKeyDictionary()
        self._times: defaultdict[int, Times] = defaultdict(Times)

    def choose(self, sequence: SequenceState, most: int, rounds: int, other_rows: int) -> int:
        """For one of a batch's `rounds`. Beside `other_rows` of any kind, a draft matters less."""
        times = self._times[rounds]
        chance = self._acceptance.get(sequence, Acceptance()).chance
        count = best_count(chance, times.share / (1 + other_rows * times.share / rounds), most)
        if other_rows or abs(times.streak) < MEASURE_EVERY:
            return count
        return 0 if times.streak > 0 else max(count, min(1, most))

    def note_round(self, sequence: SequenceState, drafted: int, accepted: int) -> None:
        seen = self._acceptance.setdefault(sequence, Acceptance())
        seen.hits = KEPT * seen.hits + accepted
        seen.misses = KEPT * seen.misses + (accepted < drafted)

    def note_batch(self, drafted: Sequence[int], seconds: float) -> None:
        times = self._times[len(drafted)]
        if abs(times.streak) >= MEASURE_EVERY:  # even if a fixed number of drafts has spoilt it
            times.streak = 0
        if any(drafted):
            times.drafted.append((sum(drafted) / len(drafted), seconds))
            times.streak = max(times.streak, 0) + 1
        else:
            times.plain.append(seconds)
            times.streak = min(times.streak, 0) - 1
