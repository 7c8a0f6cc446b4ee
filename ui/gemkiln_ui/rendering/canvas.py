"""A step's positions, shaded by their entropy."""

import math
from dataclasses import dataclass
from itertools import groupby

from gemkiln.families import CHAT_FORMATS
from gemkiln_ui.history.records import StoredStep

# A stored step is replayed without its model, so the markers of every chat format count.
FORMATS = [chat_format.markers for chat_format in CHAT_FORMATS.values()]
MARKERS = {marker for markers in FORMATS for marker in markers.all}
ENDS = {marker for markers in FORMATS for marker in markers.ends}
THOUGHT_LABELS = {markers.thought_open: markers.thought_label for markers in FORMATS}
THOUGHT_ENDS = {markers.thought_close for markers in FORMATS}
# Shading is full at the mean entropy reported for a first step, and logarithmic below.
FULL_SHADE_NATS, FAINT_NATS = 4.0, 0.02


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


def draft_text(step: StoredStep) -> str:
    return "".join(position.text for position in as_written(step) if not position.in_thought)
