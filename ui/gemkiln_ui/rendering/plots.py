"""The inspector's plots of a reply's steps."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from gemkiln_ui.history.records import StepSummary

WIDTH, HEIGHT = 600, 100
LOWEST_NATS, HIGHEST_NATS = 1e-4, 10.0
Point = tuple[float, float]


@dataclass(frozen=True)
class CanvasRun:
    """One try at a canvas. A canvas has another if it came out blank, or was stopped."""

    number: int
    # Its places among the reply's steps.
    steps: range
    is_repeat: bool


@dataclass(frozen=True)
class Plot:
    """In a box of WIDTH by HEIGHT, with a line for each run."""

    lines: list[list[Point]]
    current: Point


def canvas_runs(steps: Sequence[StepSummary]) -> list[CanvasRun]:
    starts = [at for at, step in enumerate(steps) if step.step == 1 or at == 0]
    return [
        CanvasRun(
            steps[start].canvas_index + 1,
            range(start, end),
            start > 0 and steps[start - 1].canvas_index == steps[start].canvas_index,
        )
        for start, end in zip(starts, [*starts[1:], len(steps)], strict=True)
    ]


def plots(steps: Sequence[StepSummary], runs: list[CanvasRun], current: int) -> dict[str, Plot]:
    decades = math.log10(HIGHEST_NATS / LOWEST_NATS)
    entropy = [math.log10(max(s.mean_entropy / LOWEST_NATS, 1)) / decades for s in steps]
    return {
        "entropy": _plot(entropy, runs, current),
        "accepted": _plot([s.accepted_share for s in steps], runs, current),
    }


def _plot(heights: Sequence[float], runs: list[CanvasRun], current: int) -> Plot:
    points = [
        (round(WIDTH * (n + 0.5) / len(heights), 1), round(HEIGHT * (1 - min(h, 1)), 1))
        for n, h in enumerate(heights)
    ]
    return Plot([points[run.steps.start : run.steps.stop] for run in runs], points[current])
