"""A batch's rounds: their drafts before the backbone runs, and the verdict on them after.

The target draws each token from noise keyed by its position, and a draft is accepted only if it is
that very token. So drafts change how soon a reply comes, and never the reply. A rejected draft's
keys stay in the cache, unseen, until the next round writes over them.
"""

import time
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from gemkiln.backends.tensors import Tensor
from gemkiln.runner.draft_planner import DraftPlanner, offers
from gemkiln.runner.drafters.blocks import BlockDrafter
from gemkiln.runner.drafters.drafter import Drafter, FreeDrafter
from gemkiln.runner.drafters.forced import ForcedDrafter
from gemkiln.runner.drafters.lookup import LookupDrafter
from gemkiln.runner.next_token_head import NextTokenHead
from gemkiln.runner.segments import Chunk, Round, RoundResult, Rows, Segment

Flags = NDArray[np.bool_]
# Left to choose, a drafter that guesses a token at a time is asked for no more.
MOST_MODELLED_DRAFTS = 8


class Speculation:
    def __init__(self, head: NextTokenHead, drafter: Drafter | None) -> None:
        self.drafter = drafter
        self.free_drafters: list[FreeDrafter] = [ForcedDrafter(), LookupDrafter()]
        self.planner = DraftPlanner()
        self._head = head
        self._started = self._block_seconds = 0.0
        # The rounds of this batch whose drafts are the drafter's.
        self._modelled: set[Round] = set()
        self._drafted: dict[Round, int] = {}
        self._masks: dict[Round, NDArray[np.int32]] = {}
        self._confidences: dict[Round, list[float]] = {}

    @property
    def block_drafter(self) -> BlockDrafter | None:
        return self.drafter if isinstance(self.drafter, BlockDrafter) else None

    def draft(self, segments: Sequence[Segment]) -> list[Rows]:
        """The batch, with each round as the chunk that holds its token and its drafts."""
        self._started, self._block_seconds = time.perf_counter(), 0.0
        rounds = [segment for segment in segments if isinstance(segment, Round)]
        other_rows = sum(len(s.ids) for s in segments if not isinstance(s, Round))

        chosen = {r: choice for r in rounds if (choice := self._choose(r, len(rounds), other_rows))}
        self._modelled = {r for r, (drafter, _) in chosen.items() if drafter is self.drafter}
        drafts: dict[Round, list[int]] = {round_: [] for round_ in rounds}
        for drafter in self._drafters:
            own = {r: count for r, (source, count) in chosen.items() if source is drafter}
            if own and isinstance(drafter, BlockDrafter):
                drafts |= self._block_drafts(drafter, own, len(rounds), other_rows)
            elif own:
                drafts.update(zip(own, drafter.propose(list(own.items())), strict=True))
        self._drafted = {round_: len(own) for round_, own in drafts.items()}
        self._masks = {r: r.masks(drafts[r]) for r in rounds if r.masks}
        for round_, masks in self._masks.items():
            del drafts[round_][len(masks) - 1 :]  # forbidden, so not worth a row
        return [
            Chunk(s.sequence, s.start, np.array([s.token, *drafts[s]], np.int32), is_round=True)
            if isinstance(s, Round)
            else s
            for s in segments
        ]

    def check(
        self,
        segments: Sequence[Segment],
        batch: Sequence[Rows],
        states: Sequence[Tensor],
        finite: Sequence[Flags],
    ) -> dict[int, RoundResult]:
        """Each round's outcome by its index, given each segment's states and which are finite."""
        rounds = {index: s for index, s in enumerate(segments) if isinstance(s, Round)}
        outcomes = self._verdicts(rounds, batch, states, finite) if rounds else {}
        for index, rows in enumerate(batch):
            if isinstance(rows, Chunk):
                kept = len(outcomes[index].tokens if index in outcomes else rows.ids)
                for drafter in self._drafters:
                    drafter.observe(rows.sequence, rows.start, states[index][:kept])
        modelled, self._modelled = self._modelled, set()
        confidences, self._confidences = self._confidences, {}
        for index, drawn in outcomes.items():
            counts = (drawn.drafted, len(drawn.tokens) - 1) if rounds[index] in modelled else (0, 0)
            self.planner.note_round(batch[index].sequence, *counts)
            if own := confidences.get(rounds[index]):
                self.planner.note_confidences(batch[index].sequence, own, counts[1])
        if len(rounds) == len(segments):
            seconds = time.perf_counter() - self._started - self._block_seconds
            free = bool(self._block_seconds) or not modelled
            self.planner.note_batch([d.drafted for d in outcomes.values()], seconds, free)
            if self._block_seconds:
                self.planner.note_block(len(rounds), self._block_seconds)
        return outcomes

    def close(self) -> None:
        for drafter in self._drafters:
            drafter.close()

    @property
    def _drafters(self) -> list[Drafter]:
        return [*self.free_drafters, *([self.drafter] if self.drafter else [])]

    def _choose(self, round_: Round, rounds: int, other_rows: int) -> tuple[Drafter, int] | None:
        """The drafter that promises the most tokens a second, and how many drafts to ask of it."""
        if not (most := round_.most_drafts):
            return None
        forecasts: dict[Drafter, list[float]] = {d: d.forecast(round_) for d in self.free_drafters}
        if blocks := self.block_drafter:
            most = min(most, blocks.model.most_drafts)
        elif round_.adaptive:
            most = min(most, MOST_MODELLED_DRAFTS)
        if self.drafter:
            forecasts[self.drafter] = [self.planner.chance(round_.sequence)] * most
        best = {
            drafter: self.planner.best(
                chances,
                rounds,
                other_rows,
                free=drafter is not self.drafter,
                block=drafter is blocks,
            )
            if round_.adaptive
            else offers(chances, share=0)[-1]
            for drafter, chances in forecasts.items()
            if chances
        }
        paying = [drafter for drafter, offer in best.items() if offer.drafts]
        winner = max(paying, key=lambda drafter: best[drafter].speed, default=None)
        return (winner, best[winner].drafts) if winner else None

    def _block_drafts(
        self, drafter: BlockDrafter, counts: dict[Round, int], rounds: int, other_rows: int
    ) -> dict[Round, list[int]]:
        """A drafter with a confidence head makes its whole block, which is then cut."""
        started = time.perf_counter()
        open_ended = {r for r in counts if r.adaptive and drafter.model.confidence}
        asked = [(r, r.most_drafts if r in open_ended else count) for r, count in counts.items()]
        guesses = dict(zip(counts, drafter.guess(asked), strict=True))
        self._block_seconds = time.perf_counter() - started
        for round_ in open_ended:
            own = guesses[round_]
            kept = self.planner.worth_checking(round_.sequence, own.confidences, rounds, other_rows)
            del own.tokens[kept:]
            self._confidences[round_] = own.confidences[:kept]
        return {round_: own.tokens for round_, own in guesses.items()}

    def _verdicts(
        self,
        rounds: dict[int, Round],
        batch: Sequence[Rows],
        states: Sequence[Tensor],
        finite: Sequence[Flags],
    ) -> dict[int, RoundResult]:
        draws = [
            (round_.draw_settings, range(round_.start + 1, round_.start + 1 + len(states[index])))
            for index, round_ in rounds.items()
        ]
        hidden = [states[index] for index in rounds]
        drawn, logits_of = self._head.draw(hidden, draws, self._allowed(rounds, states))
        outcomes, first = {}, 0
        for index, round_ in rounds.items():
            _, *drafts = batch[index].ids.tolist()
            if round_.redraw:
                rows = logits_of(slice(first, first + len(drafts) + 1))
                own = round_.redraw(drafts, rows, self._masks.get(round_))
                drawn[first : first + len(own)] = own
            wrong = (n for n, draft in enumerate(drafts) if draft != drawn[first + n])
            count = 1 + next(wrong, len(drafts))
            kept, sound = slice(first, first + count), bool(finite[index][:count].all())
            outcomes[index] = RoundResult(
                drawn[kept], self._drafted[round_], sound, logits_of(kept)
            )
            first += len(drafts) + 1
        self._drafted, self._masks = {}, {}  # or they would keep finished requests alive
        return outcomes

    def _allowed(
        self, rounds: dict[int, Round], states: Sequence[Tensor]
    ) -> NDArray[np.int32] | None:
        if not self._masks:
            return None
        words = next(iter(self._masks.values())).shape[1]
        return np.concatenate(
            [
                self._masks.get(round_, np.full((len(states[index]), words), -1, np.int32))
                for index, round_ in rounds.items()
            ]
        )
