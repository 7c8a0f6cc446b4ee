"""The denoising of one canvas: schedule, entropy-bound acceptance, renoising and stopping."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gemkiln.backends.tensors import Tensor
from gemkiln.bundle.model import Denoising, Model
from gemkiln.cache.sequence import SequenceState
from gemkiln.chat.prompt.gaps import GAP
from gemkiln.errors import GemkilnError
from gemkiln.events import CanvasStats, Step
from gemkiln.options import Options
from gemkiln.runner import noise
from gemkiln.runner.segments import CanvasPass, Samples, Sampling

# With canvas_length="auto": the first canvas, and the unit in which `max_tokens` narrows one.
FIRST_AUTO_LENGTH, AUTO_LENGTH_UNIT = 64, 16


def canvas_length(index: int, settings: Denoising, options: Options) -> int:
    """Of a reply's canvas `index`. Every canvas before it was kept whole."""
    if options.canvas_length != "auto":
        return options.canvas_length or settings.canvas_length
    length, written = min(FIRST_AUTO_LENGTH, settings.canvas_length), 0
    for _ in range(index):
        length, written = min(2 * length, settings.canvas_length), written + length
    if options.max_tokens is None:
        return length
    room = max(options.max_tokens - written, 1)
    return min(length, room + -room % AUTO_LENGTH_UNIT)


def scheduled_temperature(settings: Denoising, step: int) -> float:
    left = (settings.max_steps - step + 1) / settings.max_steps
    return settings.min_temperature + (settings.max_temperature - settings.min_temperature) * left


def accept(entropy: NDArray[np.float32], bound: float) -> NDArray[np.bool_]:
    """The surest positions, while the entropy of those before each stays within the bound."""
    order = np.argsort(entropy, kind="stable")
    accepted = np.empty(len(entropy), np.bool_)
    accepted[order] = np.cumsum(entropy[order], dtype=np.float64) - entropy[order] <= bound
    return accepted


def require_numbers(finite: object) -> None:
    if not finite:
        raise GemkilnError(
            "The model produced values that are not numbers, so this reply was dropped. "
            "Check the bundle with `gemkiln verify`."
        )


class Canvas:
    """Any `given` tokens are pinned: never sampled, renoised or self-conditioned."""

    def __init__(
        self,
        index: int,
        start: int,
        model: Model,
        options: Options,
        *,
        given: Sequence[int] = (),
        retry: bool = False,
    ) -> None:
        chosen = options.model_dump(include=set(Denoising.model_fields), exclude_none=True)
        assert model.denoising
        chosen["canvas_length"] = canvas_length(index, model.denoising, options)
        self._settings = model.denoising.model_copy(update=chosen)
        self._index = index
        self._options = options
        self._retry = retry
        self._vocabulary = model.text.vocabulary
        self._given = np.array(given or [GAP] * self._settings.canvas_length, np.int32)
        self._gaps = np.flatnonzero(self._given == GAP)
        self._positions = range(start, start + len(self._given))
        self._step = 1
        self._ids = self._in_gaps(self._given, self._noise())
        self._soft_embedding: Tensor | None = None
        self._unchanged_steps = 0
        self.draft: list[int] = []
        self.outcome: CanvasStats | None = None

    def next_pass(self, sequence: SequenceState) -> CanvasPass:
        temperature = scheduled_temperature(self._settings, self._step)
        counters = noise.counters(
            self._options.seed, "draw", self._step, self._positions, retry=self._retry
        )
        options = self._options
        factor = 1 if options.temperature is None else options.temperature
        sampling = Sampling(
            temperature=temperature,
            draw_temperature=temperature * factor,
            top_k=options.top_k or 0,
            top_p=options.top_p or 1,
            counters=counters[self._gaps],
            wants_soft_embedding=self._step < self._settings.max_steps,
        )
        start = self._positions.start
        return CanvasPass(sequence, start, self._ids, self._soft_embedding, self._gaps, sampling)

    def advance(self, samples: Samples) -> Step:
        require_numbers(np.isfinite(samples.entropy).all())
        accepted = accept(samples.entropy, self._settings.entropy_bound)
        length = len(self._ids)
        step = Step(
            canvas_index=self._index,
            step=self._step,
            retry=self._retry,
            temperature=scheduled_temperature(self._settings, self._step),
            canvas=self._ids.tolist(),
            draft=self._in_gaps(self._given, samples.argmax).tolist(),
            entropy=self._in_gaps(np.zeros(length), samples.entropy).tolist(),
            accepted=self._in_gaps(np.ones(length, np.bool_), accepted).tolist(),
        )
        self._unchanged_steps = self._unchanged_steps + 1 if step.draft == self.draft else 0
        self.draft = list(step.draft)
        entropy = float(samples.entropy.mean())
        settled = (
            self._unchanged_steps >= self._settings.stable_steps
            and entropy < self._settings.confidence_threshold
        )
        if settled or self._step == self._settings.max_steps:
            self.outcome = CanvasStats(steps=self._step, entropy=entropy, settled=settled)
        self._step += 1
        self._ids = self._in_gaps(self._given, np.where(accepted, samples.drawn, self._noise()))
        self._soft_embedding = samples.soft_embedding
        return step

    def _in_gaps(self, pinned: NDArray[Any], values: NDArray[Any]) -> NDArray[Any]:
        whole = pinned.copy()
        whole[self._gaps] = values
        return whole

    def _noise(self) -> NDArray[np.int32]:
        seed, vocabulary = self._options.seed, self._vocabulary
        tokens = noise.random_tokens(
            seed, self._step, self._positions, vocabulary, retry=self._retry
        )
        return tokens[self._gaps]
