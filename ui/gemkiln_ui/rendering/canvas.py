"""A step's positions, shaded by their entropy, and the plots of a reply's steps."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

from gemkiln.families import CHAT_FORMATS
from gemkiln_ui.history.records import StepSummary, StoredStep

# A stored step is replayed without its model, so the markers of every chat format count.
FORMATS = [chat_format.markers for chat_format in CHAT_FORMATS.values()]
MARKERS = {marker for markers in FORMATS for marker in markers.all}
ENDS = {marker for markers in FORMATS for marker in markers.ends}
THOUGHT_LABELS = {markers.thought_open: markers.thought_label for markers in FORMATS}
THOUGHT_ENDS = {markers.thought_close for markers in FORMATS}
# Shading is full at the mean entropy reported for a first step, and logarithmic below.
FULL_SHADE_NATS, FAINT_NATS = 4.0, 0.02
PLOT_WIDTH, PLOT_HEIGHT = 600, 100
LOWEST_PLOTTED, HIGHEST_PLOTTED = 1e-4, 10.0


@dataclass(frozen=True)
class Position:
    text: str
    entropy: float
    accepted: bool
    is_marker: bool = False
    in_thought: bool = False
    repeats: int = 1

    @property
    def shade(self) -> float:
        if self.accepted:
            return 0
        share = math.log1p(self.entropy / FAINT_NATS) / math.log1p(FULL_SHADE_NATS / FAINT_NATS)
        return round(min(1, max(share, 0.08)), 2)


@dataclass(frozen=True)
class Plot:
    """In a box of PLOT_WIDTH by PLOT_HEIGHT, with a line for each canvas."""

    lines: list[list[tuple[float, float]]]
    current: tuple[float, float]


def as_written(step: StoredStep) -> list[Position]:
    """The draft as the reply will show it: without markers, and up to a settled end."""
    pieces, shown, label = step.pieces, [], ""
    bounds = THOUGHT_ENDS.union(THOUGHT_LABELS)
    in_thought = next((piece for piece in pieces if piece in bounds), None) in THOUGHT_ENDS
    for piece, entropy, accepted in zip(pieces, step.entropy, step.accepted, strict=True):
        if piece in ENDS and accepted:
            break
        if piece in bounds:
            in_thought, label = piece in THOUGHT_LABELS, THOUGHT_LABELS.get(piece, "")
        elif piece and label.startswith(piece):
            label = label.removeprefix(piece)
        elif piece and piece not in MARKERS:
            label = ""
            shown.append(Position(piece, entropy, accepted, in_thought=in_thought))
    return shown


def in_full(step: StoredStep) -> list[Position]:
    """Every position, with a run of one settled marker, such as the padding, shown once."""
    shown = []
    rows = zip(step.pieces, step.entropy, step.accepted, strict=True)
    for (piece, accepted), run in groupby(rows, lambda row: (row[0], row[2])):
        entropies, is_marker = [row[1] for row in run], piece in MARKERS
        if is_marker and accepted:
            shown.append(Position(piece, max(entropies), True, True, repeats=len(entropies)))
        else:
            shown += [Position(piece, nats, accepted, is_marker) for nats in entropies]
    return shown


def plots(steps: Sequence[StepSummary], current: int) -> dict[str, Plot]:
    decades = math.log10(HIGHEST_PLOTTED / LOWEST_PLOTTED)
    entropy = [math.log10(max(s.mean_entropy / LOWEST_PLOTTED, 1)) / decades for s in steps]
    return {
        "entropy": _plot(steps, entropy, current),
        "accepted": _plot(steps, [s.accepted_share for s in steps], current),
    }


def _plot(steps: Sequence[StepSummary], heights: Sequence[float], current: int) -> Plot:
    points = [
        (round(PLOT_WIDTH * (n + 0.5) / len(steps), 1), round(PLOT_HEIGHT * (1 - min(h, 1)), 1))
        for n, h in enumerate(heights)
    ]
    lines: list[list[tuple[float, float]]] = []
    for step, point in zip(steps, points, strict=True):
        if step.step == 1 or not lines:
            lines.append([])
        lines[-1].append(point)
    return Plot(lines, points[current])
