"""Runs a bundle, and measures how far the run is from transformers'. `gemkiln verify` prints it."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from PIL import Image

from gemkiln.bundle.folder import Bundle
from gemkiln.diagnostics.recording import Recorder, Recording
from gemkiln_export.plan import OnProgress
from gemkiln_export.reference import verdict
from gemkiln_export.reference.replay import Outputs, recorded_outputs, replay
from gemkiln_export.reference.rounding import (
    Rounding,
    plainly_rounded,
    rounded_for_cuda,
    yardstick_precision,
)
from gemkiln_export.reference.streamed import streamed_model, unrounded

PROMPT = "Write a long story about a lighthouse."
PICTURE_PROMPT = "Describe this picture in detail, and then write a long story about it."

# Given the name of a stage, it shows the progress that is reported within it.
Stages = Callable[[str], AbstractContextManager[OnProgress]]


@dataclass(frozen=True)
class Trial:
    """The request to run. `canvases` and `steps` bound diffusion, and `tokens` the other mode."""

    prompt: str | None
    pictures: Sequence[Image.Image]
    mode: str | None
    canvases: int
    steps: int
    tokens: int
    seed: int

    def record(self, bundle: Bundle) -> Recording:
        pictures = self.pictures
        if self.prompt is None and not pictures and bundle.model.vision:
            pictures = [_test_picture()]
        length: dict[str, Any] = {"mode": self.mode, "max_tokens": self.tokens}
        if self.mode != "autoregressive" and (denoising := bundle.model.denoising):
            length = {
                "max_tokens": self.canvases * denoising.canvas_length,
                "max_steps": self.steps,
            }
        prompt = self.prompt or (PICTURE_PROMPT if pictures else PROMPT)
        with Recorder(bundle.folder, slots=1) as recorder:
            return recorder.record(prompt, pictures, image_tokens=70, seed=self.seed, **length)


def compare(
    bundle: Bundle,
    run: Recording,
    checkpoint: Path,
    adapter: Path | None,
    stages: Stages,
    *,
    own_routes: bool,
) -> dict[str, Any]:
    """The report, whose `faults` are empty if the bundle passes."""
    precision, target = bundle.manifest.precision, bundle.manifest.target
    exact = precision == "full" and target == "cpu"
    follow = not (exact or own_routes)

    def replayed(stage: str, rounding: Rounding, dtype: torch.dtype = torch.float32) -> Outputs:
        with stages(stage) as update, streamed_model(checkpoint, rounding, dtype, adapter) as model:
            return replay(model, run, update, follow_routes=follow)

    reference = replayed("Replaying in fp32", unrounded)
    ours = verdict.distance(recorded_outputs(run), reference)
    errors = {"gemkiln": ours.summary()}
    if exact:
        faults = verdict.faults_at_full(ours)
    else:
        dense, stage = not bundle.model.text.experts, "Replaying with plainly rounded weights"
        held_to = yardstick_precision(precision, checkpoint, dense=dense)
        rounded = (
            replayed(stage, partial(rounded_for_cuda, held_to, dense=dense), torch.bfloat16)
            if target == "cuda"
            else replayed(stage, partial(plainly_rounded, held_to, dense=dense))
        )
        yardstick = verdict.distance(rounded, reference)
        errors["plain_rounding"] = yardstick.summary()
        faults = verdict.faults_when_quantised(ours, yardstick, held_to, target)
    length = {"canvases": run.steps[-1].canvas_index + 1, "steps": len(run.steps)}
    return {
        "precision": precision,
        "target": target,
        "prompt_tokens": len(run.prompt_ids),
        **({"tokens": len(run.steps[0].canvas)} if run.left_to_right else length),
        "routes_followed": "all" if follow else f"{reference.ties_followed} ties",
        "errors": errors,
        "faults": faults,
    }


def _test_picture() -> Image.Image:
    gradient = Image.linear_gradient("L")
    fractal = Image.effect_mandelbrot(gradient.size, (-2, -1.25, 0.5, 1.25), 40)
    return Image.merge("RGB", (fractal, gradient, Image.radial_gradient("L"))).resize((320, 240))
