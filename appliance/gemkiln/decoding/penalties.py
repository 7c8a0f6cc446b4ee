"""Left-to-right draws with penalties, a bias or min_p, which the graphs' Draw does not take.

They are made in numpy from the round's logits, so they work with any bundle on any device. The
order is that of transformers: bias, penalties, temperature, top_k, top_p, min_p.
"""

from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from gemkiln.bundle.contract import DRAW_BLOCK
from gemkiln.options import Options
from gemkiln.runner import noise
from gemkiln.runner.next_token_head import NOISE_STEP
from gemkiln.runner.segments import DrawSettings

Logits = NDArray[np.float32]
PENALTY_OPTIONS = (
    "min_p",
    "repetition_penalty",
    "frequency_penalty",
    "presence_penalty",
    "logit_bias",
)


class Penalties:
    """`repetition_penalty` counts the prompt's tokens too. OpenAI's two count the reply's alone."""

    def __init__(self, options: Options, settings: DrawSettings, prompt: Sequence[int]) -> None:
        self._options, self._settings = options, settings
        self._in_prompt = np.unique(prompt)
        self._position = len(prompt)
        self._counts: Counter[int] = Counter()

    def note(self, tokens: Sequence[int]) -> None:
        """These have joined the reply."""
        self._counts.update(tokens)
        self._position += len(tokens)

    def draw(
        self, drafts: Sequence[int], logits: Iterable[Logits], masks: NDArray[np.int32] | None
    ) -> list[int]:
        """The drafts that the model draws too, and then its own token."""
        tokens: list[int] = []
        for row, own in enumerate(logits):
            scores = self.adjusted(own, tokens)
            if masks is not None:
                bits = np.unpackbits(masks[row].view(np.uint8), count=len(own), bitorder="little")
                scores[bits == 0] = -np.inf
            tokens.append(self._drawn(scores, self._position + row))
            if tokens[-1] not in drafts[row : row + 1]:
                break
        return tokens

    def adjusted(self, logits: Logits, ahead: Sequence[int] = ()) -> Logits:
        """For the token that follows the reply so far and `ahead`."""
        options, scores = self._options, logits.copy()
        scores[list(options.logit_bias)] += np.array([*options.logit_bias.values()], np.float32)
        counts = self._counts + Counter(ahead)
        written = np.fromiter(counts, np.intp, len(counts))
        if (penalty := options.repetition_penalty) != 1:
            seen = np.concatenate([self._in_prompt, written])
            own = scores[seen]
            scores[seen] = np.where(own < 0, own * penalty, own / penalty)
        times = np.fromiter(counts.values(), np.float32, len(counts))
        scores[written] -= times * options.frequency_penalty + options.presence_penalty
        return scores

    def candidates(self, scores: Logits) -> tuple[NDArray[np.intp], NDArray[np.float64]]:
        """The tokens that may be drawn, and their weights. The likeliest has the weight 1."""
        how = self._settings
        floor = (
            np.partition(scores, -how.top_k)[-how.top_k] if 0 < how.top_k < len(scores) else None
        )
        tokens = np.arange(len(scores)) if floor is None else np.flatnonzero(scores >= floor)
        weights = np.exp((scores[tokens].astype(np.float64) - scores.max()) / how.temperature)
        least = self._options.min_p
        if how.top_p < 1:
            rising = np.sort(weights)
            tails = np.cumsum(rising)
            dropped = np.searchsorted(tails[:-1], (1 - how.top_p) * tails[-1], "right")
            least = max(least, rising[dropped])
        kept = (weights >= least) & (weights > 0)
        return tokens[kept], weights[kept]

    def _drawn(self, scores: Logits, position: int) -> int:
        """As ops/cpu/draw.cc draws: a block of the vocabulary, then a token of it. With the same
        noise, a drafter's guesses still tend to be right.
        """
        # Logits that are not numbers fail the request once the round is over.
        if self._settings.temperature == 0 or not np.isfinite(scores.max()):
            return int(scores.argmax())
        tokens, weights = self.candidates(scores)
        positions = range(position, position + 1)
        counter = noise.counters(self._settings.seed, "draw", NOISE_STEP, positions)
        masses = np.bincount(tokens // DRAW_BLOCK, weights)
        block = _race(masses, DRAW_BLOCK + np.arange(len(masses)), counter)
        inside = tokens // DRAW_BLOCK == block
        return int(tokens[inside][_race(weights[inside], tokens[inside] % DRAW_BLOCK, counter)])


def _race(
    weights: NDArray[np.number], numbers: NDArray[np.intp], counter: NDArray[np.uint64]
) -> int:
    """The index of the winner. `numbers` says which random number each entrant takes."""
    uniform = (noise.random_bits(counter + numbers.astype(np.uint64)) + 0.5) * 2.0**-32
    return int((weights / -np.log1p(-uniform)).argmax())
