"""gemkiln's prefill and steps, through its scheduler, with logits as peaked as is asked for."""

import os
import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
from PIL import Image

from gemkiln import Appliance
from gemkiln.backends.sessions import onnxruntime
from gemkiln.bundle.folder import Bundle
from gemkiln.media.image_grid import Picture, fit_picture
from gemkiln.runner.runner import Runner
from gemkiln.runner.segments import CanvasPass, Outcome, Rows, Samples, Sampling, Segment, States
from gemkiln.scheduler.memory.plan import MemoryPlan
from speed import turns

PROMPT_TOKENS, TIMED_STEPS = 512, 2
# The middle of the entropies reported for the real model's first step. Later steps are more peaked.
PEAKED_NATS = 3.5
FLAT_TEMPERATURE = 8.0


@dataclass
class Batch:
    started: float
    is_step: bool
    graphs: list[float] = field(default_factory=list)  # seconds inside ONNX Runtime
    entropy: float = 0


class TimedRunner(Runner):
    """Every step takes `temperature`, which sets how peaked the distributions are. Larger logits
    would not: under the soft cap, random ones grow flat again.
    """

    temperature = 1.0
    batches: list[Batch]

    def run(self, segments: Sequence[Segment]) -> list[Outcome]:
        [segment] = segments
        batch = Batch(time.perf_counter(), isinstance(segment, CanvasPass))
        self.batches.append(batch)
        if isinstance(segment, CanvasPass) and isinstance(segment.wanted, Sampling):
            heat = self.temperature
            wanted = replace(segment.wanted, temperature=heat, draw_temperature=heat)
            segment = replace(segment, wanted=wanted)
        execute = onnxruntime.InferenceSession.run_with_iobinding

        def timed(*arguments: Any) -> None:
            batch.graphs.append(turns.seconds(lambda: execute(*arguments)))

        with mock.patch.object(onnxruntime.InferenceSession, "run_with_iobinding", timed):
            [outcome] = super().run([segment])
        if isinstance(outcome, Samples):
            batch.entropy = float(outcome.entropy.mean())
        return [outcome]

    def run_backbone(self, segments: Sequence[Rows]) -> States:
        states = super().run_backbone(segments)
        if isinstance(segments[0], CanvasPass):
            self.hidden = np.array(states.hidden)
        return states


class TimedAppliance(Appliance):
    def __init__(self, bundle: Path, threads: int, **environment: str) -> None:
        with mock.patch.dict(os.environ, environment):
            super().__init__(bundle, "cpu", threads=threads, context=2048, slots=1)
        self._seed = 0
        self._filler = PROMPT_TOKENS - len(self._chat("0", 1, canvas_length=1)) + 1

    def _open_runner(self, bundle: Bundle, plan: MemoryPlan, threads: int) -> Runner:
        self.runner = TimedRunner(bundle, plan, threads)
        return self.runner

    def _chat(self, prompt: str, steps: int, **options: int) -> list[int]:
        self.runner.batches = []
        options |= {"max_steps": steps, "confidence_threshold": 0, "max_tokens": 1, "seed": 0}
        return self.chat(prompt, None, **options).prompt_ids

    def read_prompt(self, steps: int, *, new: bool = True) -> list[int]:
        """A digit is a token. A `new` prompt misses the prefix cache."""
        self._seed += new
        digits = np.random.default_rng(self._seed).integers(10, size=self._filler)
        return self._chat("".join(map(str, digits)), steps)

    def peaked_temperature(self) -> float:
        """Also a warm-up."""
        self.read_prompt(2)
        logits = np.stack([*self.runner.next_token.logits(self.runner.hidden[::8])]).astype(float)
        logits -= logits.max(axis=1, keepdims=True)
        low, high = 0.1, 2.0
        for _ in range(10):
            temperature = (low + high) / 2
            weights = np.exp(logits / temperature)
            totals = weights.sum(axis=1)
            entropy = np.log(totals) - (weights * logits).sum(axis=1) / totals / temperature
            low, high = (low, temperature) if entropy.mean() > PEAKED_NATS else (temperature, high)
        return temperature

    def time_steps(self, temperature: float, *, prefill: bool = True) -> turns.Samples:
        """The last step is not timed, since it makes no soft embedding."""
        self.runner.temperature = temperature
        self.read_prompt(TIMED_STEPS + 1, new=prefill)
        steps = [batch for batch in self.runner.batches if batch.is_step]
        timed = [(step, after.started - step.started) for step, after in pairwise(steps)]
        return {
            **({"prefill": [steps[0].started - self.runner.batches[0].started]} if prefill else {}),
            "step": [whole for _, whole in timed],
            "layers": [step.graphs[0] for step, _ in timed],
            "head": [step.graphs[1] for step, _ in timed],
            "python": [1 - sum(step.graphs) / whole for step, whole in timed],
            "entropy": [step.entropy for step, _ in timed],
        }

    def picture(self, tokens: int) -> Picture:
        """Its shape fills budgets of 70, 280 and 1120 exactly."""
        pixels = np.random.default_rng(0).integers(256, size=(672, 960, 3), dtype=np.uint8)
        assert self._bundle.model.vision
        return fit_picture(Image.fromarray(pixels), tokens, self._bundle.model.vision)

    def time_vision(self, picture: Picture) -> turns.Samples:
        return {"vision": [turns.seconds(lambda: self.runner.run_vision(picture))]}
