"""transformers in bf16, through its own `generate`."""

import time
from collections import defaultdict
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from transformers import DiffusionGemmaForBlockDiffusion

from speed.turns import Samples, seconds


class EnoughStepsError(Exception):
    pass


class StepClock:
    """A streamer, which `generate` hands each step's draft. The first step is left out, since
    transformers computes no soft embedding in it.
    """

    def __init__(self) -> None:
        self.marks: list[float] = []

    def put(self, value: torch.Tensor) -> None:
        pass

    def put_draft(self, value: torch.Tensor) -> None:
        self.marks.append(time.perf_counter())
        if len(self.marks) == 2:
            raise EnoughStepsError


class Transformers:
    """It gets the faster of its two expert implementations."""

    def __init__(self, checkpoint: Path, threads: int, prompt_ids: list[int]) -> None:
        torch.set_num_threads(threads)
        self._model: Any = DiffusionGemmaForBlockDiffusion.from_pretrained(
            checkpoint, dtype=torch.bfloat16
        )
        self._ids = torch.tensor([prompt_ids])
        experts = min(("eager", "grouped_mm"), key=self._try_experts)
        self._model.set_experts_implementation(experts)

    @torch.no_grad()
    def _try_experts(self, name: str) -> float:
        self._model.set_experts_implementation(name)
        return min(seconds(lambda: self._model.model.encoder(self._ids[:, :256])) for _ in range(2))

    def time_steps(self) -> Samples:
        model, clock = self._model, StepClock()
        encoder, decoder = model.model.encoder, model.model.decoder
        spans = {
            "prefill": (encoder, encoder),
            "forward": (decoder, model.lm_head),
            "layers": (decoder.layers[0], decoder.layers[-1]),
        }
        marks: defaultdict[str, list[float]] = defaultdict(list)

        def mark(name: str) -> Any:
            return lambda *_: marks[name].append(time.perf_counter())

        with ExitStack() as hooks, suppress(EnoughStepsError):
            for name, (first, last) in spans.items():
                hooks.enter_context(first.register_forward_pre_hook(mark(name)))
                hooks.enter_context(last.register_forward_hook(mark(name)))
            model.generate(self._ids, streamer=clock)
        parts = {name: [times[-1] - times[-2]] for name, times in marks.items()}
        return {"step": np.diff(clock.marks).tolist(), **parts}

    @torch.no_grad()
    def time_vision(self, pixels: NDArray[np.float32], positions: NDArray[np.int32]) -> Samples:
        inputs = torch.tensor(pixels[None]).bfloat16(), torch.tensor(positions[None]).long()
        return {"vision": [seconds(lambda: self._model.model.encoder.get_image_features(*inputs))]}
