"""The pace at which a tab is shown a reply's steps, on a clock that the test moves."""

from itertools import groupby

import pytest

from gemkiln_ui.chat.playback import STEP_SECONDS, Playback
from gemkiln_ui.chat.running import Frame
from gemkiln_ui.history.records import Message

TICK = 0.01
REPLY = Message(role="assistant")


def played(steps, seconds_each):
    """For each step that is shown, its number and how long it stays; and the delay of the end."""
    frames = [Frame(REPLY, number=n, time=n * seconds_each) for n in range(steps + 1)]
    end = Frame(REPLY, number=steps + 1, time=frames[-1].time)
    playback, shown = Playback(frames[0]), []
    while not shown or shown[-1] != end.number:
        now = len(shown) * TICK
        made = [frame for frame in [*frames, end] if frame.time <= now]
        shown.append(playback.frame(made[-1], made[1 : steps + 1], now).number)
    stays = {n: len([*run]) * TICK for n, run in groupby(shown) if 0 < n < end.number}
    return stays, now - end.time


@pytest.mark.parametrize("steps, seconds_each", [(7, 0.001), (16, 0.15), (5, 3)])
def test_every_step_is_shown_if_they_fit(steps, seconds_each):
    stays, delay = played(steps, seconds_each)
    assert list(stays) == [*range(1, steps + 1)] and min(stays.values()) >= STEP_SECONDS - TICK
    assert delay <= (STEP_SECONDS + 2 * TICK if seconds_each > 1 else 2)


@pytest.mark.parametrize("steps, seconds_each", [(40, 0.001), (500, 0.02)])
def test_too_many_steps_are_thinned_and_the_end_waits_two_seconds_at_most(steps, seconds_each):
    stays, delay = played(steps, seconds_each)
    assert len(stays) >= 8 and min(stays.values()) >= STEP_SECONDS - TICK and delay <= 2
