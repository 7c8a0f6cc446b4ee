"""A batch's rounds: their drafts before the backbone runs, and the verdict on them after.

The target draws each token from noise keyed by its position, and a draft is accepted only if it is
that very token. So drafts change how soon a reply comes, and never the reply. A rejected draft's
keys stay in the cache, unseen, until the next round writes over them.
"""

import time
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from gemkiln.runtime.drafting.drafter import Drafter
from gemkiln.runtime.drafting.planner import Planner
from gemkiln.runtime.next_token import NextTokenHead
from gemkiln.runtime.segments import Chunk, Drawn, Round, Rows, Segment

Floats = NDArray[np.float32]


class Speculation:
    def __init__(self, head: NextTokenHead, drafter: Drafter | None) -> None:
        self.drafter = drafter
        self.planner = Planner()
        self._head = head
        self._started = 0.0

    def draft(self, segments: Sequence[Segment]) -> list[Rows]:
        """The batch, with each round as the chunk that holds its token and its drafts."""
        self._started = time.perf_counter()
        rounds = [segment for segment in segments if isinstance(segment, Round)]
        other_rows = sum(len(s.ids) for s in segments if not isinstance(s, Round))

        def count(round_: Round) -> int:
            if not round_.adaptive:
                return round_.most_drafts
            return self.planner.choose(round_.table, round_.most_drafts, len(rounds), other_rows)

        drafts: dict[Round, list[int]] = {}
        if self.drafter and rounds:
            proposed = self.drafter.propose([(round_, count(round_)) for round_ in rounds])
            drafts = dict(zip(rounds, proposed, strict=True))
        return [
            Chunk(s.table, s.start, np.array([s.token, *drafts.get(s, ())], np.int32))
            if isinstance(s, Round)
            else s
            for s in segments
        ]

    def check(
        self, segments: Sequence[Segment], batch: Sequence[Rows], states: Sequence[Floats]
    ) -> dict[int, Drawn]:
        """Each round's outcome by its index, given the states of each of the batch's segments."""
        rounds = {index: s for index, s in enumerate(segments) if isinstance(s, Round)}
        outcomes = self._verdicts(rounds, batch, states) if rounds else {}
        if not self.drafter:
            return outcomes
        for index, rows in enumerate(batch):
            if isinstance(rows, Chunk):
                kept = len(outcomes[index].tokens if index in outcomes else rows.ids)
                self.drafter.observe(rows.table, rows.start, states[index][:kept])
        for index, drawn in outcomes.items():
            self.planner.note_round(batch[index].table, drawn.drafted, len(drawn.tokens) - 1)
        if len(rounds) == len(segments):
            seconds = time.perf_counter() - self._started
            self.planner.note_batch([drawn.drafted for drawn in outcomes.values()], seconds)
        return outcomes

    def close(self) -> None:
        if self.drafter:
            self.drafter.close()

    def _verdicts(
        self, rounds: dict[int, Round], batch: Sequence[Rows], states: Sequence[Floats]
    ) -> dict[int, Drawn]:
        draws = [
            (round_.drawing, range(round_.start + 1, round_.start + 1 + len(states[index])))
            for index, round_ in rounds.items()
        ]
        drawn, _ = self._head.draw(np.concatenate([states[index] for index in rounds]), draws)
        outcomes = {}
        for index in rounds:
            _, *drafts = batch[index].ids.tolist()
            own, drawn = drawn[: len(drafts) + 1], drawn[len(drafts) + 1 :]
            kept = 1 + next((n for n, draft in enumerate(drafts) if draft != own[n]), len(drafts))
            finite = bool(np.isfinite(states[index][:kept]).all())
            outcomes[index] = Drawn(own[:kept], len(drafts), finite)
        return outcomes
