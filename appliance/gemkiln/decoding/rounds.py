"""Left-to-right decoding of one reply: how its tokens are drawn, and how many are drafted."""

from collections.abc import Sequence

from gemkiln.bundle.model import Sampling
from gemkiln.cache.sequence import SequenceState
from gemkiln.chat.grammars.guide import Guide
from gemkiln.decoding.penalties import PENALTY_OPTIONS, Penalties
from gemkiln.events import DraftStats
from gemkiln.options import MOST_DRAFTS, Options
from gemkiln.runner.segments import DrawSettings, Round, RoundResult


class Rounds:
    def __init__(
        self, options: Options, usual: Sampling, prompt: Sequence[int], guide: Guide | None
    ) -> None:
        self._guide = guide
        chosen = options.model_dump(include=set(Sampling.model_fields), exclude_none=True)
        self._draw_settings = DrawSettings(options.seed, **usual.model_dump() | chosen)
        self._penalties: Penalties | None = None
        if any(map(options.is_set, PENALTY_OPTIONS)):
            self._penalties = Penalties(options, self._draw_settings, prompt)
        self._adaptive = options.draft_tokens is None
        self._most = MOST_DRAFTS if options.draft_tokens is None else options.draft_tokens
        self._rounds = self._with_drafts = self._drafted = self._accepted = 0

    @property
    def stats(self) -> DraftStats:
        return DraftStats(
            rounds=self._rounds,
            rounds_with_drafts=self._with_drafts,
            drafted=self._drafted,
            accepted=self._accepted,
        )

    def next_round(self, sequence: SequenceState, history: Sequence[int], room: int) -> Round:
        """From the last token of `history`. `room` is how many tokens the reply may still take."""
        most, guide = min(self._most, max(room - 1, 0)), self._guide
        return Round(
            sequence,
            start=len(history) - 1,
            token=history[-1],
            draw_settings=self._draw_settings,
            most_drafts=most,
            adaptive=self._adaptive,
            masks=guide.masks if guide else None,
            redraw=self._penalties.draw if self._penalties else None,
            history=history,
            forced=guide.forced() if guide and most else (),
        )

    def count(self, drawn: RoundResult, taken: int) -> None:
        """`taken` of its tokens are in the reply. Drafts beyond the reply's end gained nothing."""
        if self._penalties:
            self._penalties.note(drawn.tokens)
        self._rounds += 1
        self._with_drafts += drawn.drafted > 0
        self._drafted += drawn.drafted
        self._accepted += max(taken - 1, 0)
