"""Drafts that are certain: the tokens for which a grammar leaves no choice."""

from collections.abc import Sequence

from gemkiln.backends.tensors import Tensor
from gemkiln.cache.sequence import SequenceState
from gemkiln.runner.segments import Round


class ForcedDrafter:
    def forecast(self, round_: Round) -> list[float]:
        return [1.0] * min(len(round_.forced), round_.most_drafts)

    def propose(self, rounds: Sequence[tuple[Round, int]]) -> list[list[int]]:
        return [list(round_.forced[:count]) for round_, count in rounds]

    def observe(self, sequence: SequenceState, start: int, states: Tensor) -> None: ...

    def close(self) -> None: ...
