"""All that the runtime knows of a drafter. Its geometry, graphs and any cache are its own."""

from collections.abc import Sequence
from typing import Protocol

from gemkiln.backends.tensors import Tensor
from gemkiln.cache.sequence import SequenceState
from gemkiln.runner.segments import Round


class Drafter(Protocol):
    """Whatever is kept for a sequence must hold it weakly."""

    def observe(self, sequence: SequenceState, start: int, states: Tensor) -> None:
        """Takes the target's final states from `start` on, for tokens that are there to stay.

        Those of a cached prefix never come, and a run of positions may come again.
        """

    def propose(self, rounds: Sequence[tuple[Round, int]]) -> list[list[int]]:
        """For each round, up to so many guesses at the tokens after its own."""

    def close(self) -> None: ...


class FreeDrafter(Drafter, Protocol):
    """One that runs no model, and so can tell beforehand how good its drafts will be."""

    def forecast(self, round_: Round) -> list[float]:
        """For each draft that it has, the chance that it is accepted if those before it are."""
