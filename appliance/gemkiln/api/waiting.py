"""Estimates how long a running reply will keep its reader waiting, from the pace of its events."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from gemkiln.decoding.canvas import FIRST_AUTO_LENGTH
from gemkiln.events import Event, Progress, Step
from gemkiln.options import IMAGE_BUDGETS, OPTIONS, use_of

# Denoising steps a canvas: the middle of the 12 to 16 that are reported for the real model.
ASSUMED_STEPS = 14
# A stage that takes less than this in all needs no estimate.
SLOW_SECONDS = 10

Stage = Literal["images", "prefill", "canvas"]
ENDS: dict[Stage, str] = {
    "images": "the pictures are read",
    "prefill": "the prompt is read",
    "canvas": "this canvas is done",
}


@dataclass(frozen=True, kw_only=True)
class Wait:
    """About `seconds` until this stage ends. `faster` has changes of options that shorten it."""

    stage: Stage
    seconds: float
    faster: dict[str, Any]

    def describe(self) -> str:
        minutes, seconds = round(self.seconds / 60), max(round(self.seconds), 1)
        amount = f"{minutes} min" if seconds >= 100 else f"{seconds} s"
        return f"About {amount} until {ENDS[self.stage]}"


class WaitEstimator:
    """Give it the options of one request, and then each event as it arrives."""

    def __init__(
        self,
        options: Mapping[str, Any] | None = None,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._options = {name: v for name, v in (options or {}).items() if v is not None}
        self._clock = clock
        self._last: Event | None = None
        self._last_time = clock()
        # The units of work that each stage has done, and the seconds that they took.
        self._work: dict[Stage, tuple[int, float]] = {}
        self._finished_steps: list[int] = []
        self._newest_step = 0

    def update(self, event: Event) -> Wait | None:
        """None unless the reply is in a slow stage whose pace is known."""
        last, now = self._last, self._clock()
        seconds, self._last, self._last_time = now - self._last_time, event, now
        if isinstance(event, Step):
            return self._after_step(event, seconds)
        if not isinstance(event, Progress) or event.stage == "queue":
            return None
        if isinstance(last, Progress) and last.stage == event.stage and event.done > last.done:
            self._count(event.stage, event.done - last.done, seconds)
        budget = int(self._options.get("image_tokens", OPTIONS["image_tokens"].default))
        smaller = [size for size in IMAGE_BUDGETS if size < budget and event.stage == "images"]
        faster = {"image_tokens": smaller[-1]} if smaller else {}
        return self._wait(event.stage, event.done, event.total, faster)

    def _after_step(self, step: Step, seconds: float) -> Wait | None:
        if step.step == 1 and self._newest_step:
            self._finished_steps.append(self._newest_step)
        if step.step <= 2:  # a first step also waits for the text before it to be encoded
            self._work.pop("canvas", None)
        self._newest_step = step.step
        self._count("canvas", 1, seconds)
        earlier = self._finished_steps or [ASSUMED_STEPS]
        total = max(round(sum(earlier) / len(earlier)), step.step + 1)
        total = min(total, int(self._options.get("max_steps", total)))
        can_narrow = self._options.get("canvas_length") != "auto"
        is_wide = len(step.canvas) > FIRST_AUTO_LENGTH
        faster = {"canvas_length": "auto"} if can_narrow and is_wide else self._left_to_right()
        return self._wait("canvas", step.step, total, faster)

    def _left_to_right(self) -> dict[str, Any]:
        """That mode refuses the options for denoising, so they are unset."""
        denoising = [name for name, field in OPTIONS.items() if use_of(field).mode == "diffusion"]
        return {"mode": "autoregressive"} | {n: None for n in denoising if n in self._options}

    def _count(self, stage: Stage, units: int, seconds: float) -> None:
        done, spent = self._work.get(stage, (0, 0.0))
        self._work[stage] = done + units, spent + seconds

    def _wait(self, stage: Stage, done: int, total: int, faster: dict[str, Any]) -> Wait | None:
        if stage not in self._work or done >= total:
            return None
        units, spent = self._work[stage]
        left = (total - done) * spent / units
        if spent + left < SLOW_SECONDS:
            return None
        return Wait(stage=stage, seconds=left, faster=faster)
