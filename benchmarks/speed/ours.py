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
from gemkiln.bundle.folder import Bundle
from gemkiln.prompt.image_grid import Picture, fit_picture
from gemkiln.runtime.memory import MemoryPlan
from gemkiln.runtime.runner import Runner
from gemkiln.runtime.segments import CanvasPass, Outcome, Rows, Samples, Sampling, Segment, States
from gemkiln.runtime.sessions import onnxruntime
from speed import turns

PROMPT_TOKENS, TIMED_STEPS = 512, 2
# A first step's, and the middle of the entropies reported for it on the real model.
TEMPERATURE, PEAKED_NATS = 0.8, 3.5
FLAT_GAIN = 0.1


@dataclass
class Batch:
    started: float
    is_step: bool
    graphs: list[float] = field(default_factory=list)  # seconds inside ONNX Runtime
    entropy: float = 0


class TimedRunner(Runner):
    """It multiplies a canvas's final states by `gain`, which sets how peaked the logits are."""

    gain = 1.0
    batches: list[Batch]

    def run(self, segments: Sequence[Segment]) -> list[Outcome]:
        [segment] = segments
        batch = Batch(time.perf_counter(), isinstance(segment, CanvasPass))
        self.batches.append(batch)
        if isinstance(segment, CanvasPass) and isinstance(segment.wanted, Sampling):
            wanted = replace(segment.wanted, temperature=TEMPERATURE, draw_temperature=TEMPERATURE)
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
            self.hidden = np.asarray(states.hidden)
            self.hidden *= np.float32(self.gain)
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

    def peaked_gain(self) -> float:
        """Also a warm-up."""
        self.runner.gain, cap = 1, self._bundle.model.text.soft_cap
        self.read_prompt(2)
        capped = np.stack([*self.runner.next_token.logits(self.runner.hidden[::8])])
        logits = np.arctanh(capped / cap)

        low, high = 0.0, 4.0
        for _ in range(10):
            gain = (low + high) / 2
            weights = np.exp(cap * np.tanh(gain * logits) / TEMPERATURE)
            shares = weights / weights.sum(axis=1, keepdims=True)
            entropy = -(shares * np.log(shares)).sum(axis=1).mean()
            low, high = (gain, high) if entropy > PEAKED_NATS else (low, gain)
        return gain

    def time_steps(self, gain: float, *, prefill: bool = True) -> turns.Samples:
        """The last step is not timed, since it makes no soft embedding."""
        self.runner.gain = gain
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
        return fit_picture(Image.fromarray(pixels), tokens, self._bundle.model.vision)

    def time_vision(self, picture: Picture) -> turns.Samples:
        return {"vision": [turns.seconds(lambda: self.runner.run_vision(picture))]}
