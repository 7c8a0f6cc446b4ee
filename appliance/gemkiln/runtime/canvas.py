"""The denoising of one canvas: schedule, entropy-bound acceptance, renoising and stopping."""

import numpy as np
from numpy.typing import NDArray

from gemkiln.bundle.model import Denoising, Model
from gemkiln.errors import GemkilnError
from gemkiln.events import CanvasStats, Step
from gemkiln.options import Options
from gemkiln.runtime import noise
from gemkiln.runtime.pages import PageTable
from gemkiln.runtime.segments import CanvasPass, Samples, Sampling


def scheduled_temperature(settings: Denoising, step: int) -> float:
    left = (settings.max_steps - step + 1) / settings.max_steps
    return settings.min_temperature + (settings.max_temperature - settings.min_temperature) * left


def accept(entropy: NDArray[np.float32], bound: float) -> NDArray[np.bool_]:
    """The surest positions, while the entropy of those before each stays within the bound."""
    order = np.argsort(entropy, kind="stable")
    accepted = np.empty(len(entropy), np.bool_)
    accepted[order] = np.cumsum(entropy[order], dtype=np.float64) - entropy[order] <= bound
    return accepted


class Canvas:
    def __init__(self, index: int, start: int, model: Model, options: Options) -> None:
        chosen = options.model_dump(include=set(Denoising.model_fields), exclude_none=True)
        self._settings = model.denoising.model_copy(update=chosen)
        self._index = index
        self._options = options
        self._vocabulary = model.text.vocabulary
        self._positions = range(start, start + self._settings.canvas_length)
        self._step = 1
        self._ids = self._noise()
        self._soft_embedding: NDArray[np.float32] | None = None
        self._unchanged_steps = 0
        self.draft: list[int] = []
        self.outcome: CanvasStats | None = None

    def next_pass(self, table: PageTable) -> CanvasPass:
        temperature = scheduled_temperature(self._settings, self._step)
        sampling = Sampling(
            temperature=temperature,
            draw_temperature=temperature * self._options.temperature,
            top_k=self._options.top_k,
            top_p=self._options.top_p,
            counters=noise.counters(self._options.seed, "draw", self._step, self._positions),
            wants_soft_embedding=self._step < self._settings.max_steps,
        )
        return CanvasPass(table, self._positions.start, self._ids, self._soft_embedding, sampling)

    def advance(self, samples: Samples) -> Step:
        if not np.isfinite(samples.entropy).all():
            raise GemkilnError(
                "The model produced values that are not numbers, so this reply was dropped. "
                "Check the bundle with `gemkiln verify`."
            )
        accepted = accept(samples.entropy, self._settings.entropy_bound)
        step = Step(
            canvas_index=self._index,
            step=self._step,
            temperature=scheduled_temperature(self._settings, self._step),
            canvas=self._ids.tolist(),
            draft=samples.argmax.tolist(),
            entropy=samples.entropy.tolist(),
            accepted=accepted.tolist(),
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
        self._ids = np.where(accepted, samples.drawn, self._noise())
        self._soft_embedding = samples.soft_embedding
        return step

    def _noise(self) -> NDArray[np.int32]:
        return noise.random_tokens(
            self._options.seed, self._step, self._positions, self._vocabulary
        )
