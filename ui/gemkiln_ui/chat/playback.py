"""Which frame of a reply a tab shows, when steps come faster than the eye can follow."""

import math
from collections.abc import Sequence

from gemkiln_ui.chat.running import Frame

# Each step that is shown stays this long, and the tab falls at most so far behind the model.
STEP_SECONDS, MOST_LAG_SECONDS = 0.2, 1.8


class Playback:
    """Shows every real step if that fits in the lag, and otherwise evenly spaced ones."""

    def __init__(self, first: Frame) -> None:
        self._frame, self._held_until = first, 0.0

    def frame(self, newest: Frame, recent_steps: Sequence[Frame], now: float) -> Frame:
        if now < self._held_until:
            return self._frame
        unseen = [frame for frame in recent_steps if frame.number > self._frame.number]
        turns = (unseen[-1].time + MOST_LAG_SECONDS - now) // STEP_SECONDS if unseen else 0
        if turns >= 1:
            self._frame = unseen[math.ceil(len(unseen) / turns) - 1]
            self._held_until = now + STEP_SECONDS
        else:
            self._frame = newest
        return self._frame
