"""The log probabilities of a reply's text, at temperature 1 and before any mask."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gemkiln.bundle.vocabulary import Vocabulary
from gemkiln.events import Logprob


def log_probabilities(logits: NDArray[np.float32]) -> NDArray[np.float64]:
    shifted = logits.astype(np.float64) - logits.max()
    logs: NDArray[np.float64] = shifted - np.log(np.exp(shifted).sum())
    return logs


class Logprobs:
    """Pairs tokens with the text that they become, which may be later than they come, or never."""

    def __init__(self, vocabulary: Vocabulary, alternatives: int) -> None:
        self._vocabulary = vocabulary
        self._spelling = {token: marker for marker, token in vocabulary.markers.items()}
        self._alternatives = alternatives
        self._unplaced: list[Logprob] = []
        # With the place in the text where each begins.
        self._placed: list[tuple[int, Logprob]] = []
        self._sent = 0

    @property
    def sent(self) -> list[Logprob]:
        return [entry for _, entry in self._placed[: self._sent]]

    def score(self, token: int, logits: NDArray[np.float32]) -> None:
        self._unplaced.append(self.scored(token, logits))

    def scored(self, token: int, logits: NDArray[np.float32]) -> Logprob:
        # Only the sum is in float64: a scored prompt comes here for each of its tokens.
        peak, count = logits.max(), self._alternatives
        total = float(peak) + math.log(np.exp(logits - peak).sum(dtype=np.float64))
        best = np.argpartition(logits, -count)[-count:].tolist() if count else []
        best.sort(key=lambda other: (-logits[other], other))
        top = [self._entry(other, float(logits[other]) - total) for other in best]
        return self._entry(token, float(logits[token]) - total, top_logprobs=top)

    def place(self, text: str, start: int) -> None:
        """`text` was added at `start`. It is made of the last tokens; the rest were no text."""
        spelled = text.encode()
        end, placed = len(spelled), []
        for entry in reversed(self._unplaced):
            if end > 0 and entry.bytes:
                end -= len(entry.bytes)
                placed.append((start + len(spelled[: max(end, 0)].decode(errors="ignore")), entry))
        self._placed += reversed(placed)
        self._unplaced = []

    def send(self, final: int) -> tuple[Logprob, ...]:
        """Those that are new, and begin within the first `final` characters."""
        new = tuple(entry for start, entry in self._placed[self._sent :] if start < final)
        self._sent += len(new)
        return new

    def _entry(self, token: int, logprob: float, **more: Any) -> Logprob:
        spelled = self._vocabulary.token_bytes(token)
        shown = self._spelling.get(token) or spelled.decode(errors="backslashreplace")
        return Logprob(token=shown, bytes=list(spelled), logprob=logprob, **more)


class EveryLogprob(Logprobs):
    """An entry for every token, text or not, since evaluation harnesses go by position."""

    def score(self, token: int, logits: NDArray[np.float32]) -> None:
        self._placed.append((-1, self.scored(token, logits)))
