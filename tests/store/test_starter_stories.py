"""The starter's stories take many steps, so these tests depend on convergence."""

import pytest

from gemkiln import Appliance, Step
from gemkiln.store import starter
from gemkiln_export.export import export
from gemkiln_export.starter.score import in_gemkiln, in_transformers
from gemkiln_export.starter.stories import is_story
from gemkiln_export.starter.story_score import share_read_rightly, tell_stories

SEEDS = 50


@pytest.fixture(scope="module")
def appliance():
    with Appliance("starter", context=1024) as opened:
        yield opened


def assert_well_told(telling):
    assert telling.valid >= 0.9
    assert telling.different >= 40
    assert telling.canvases >= 2 * SEEDS
    assert telling.steps >= 5 * telling.canvases
    assert telling.settled == 1


@pytest.mark.parametrize("after_another", [False, True])
def test_stories_are_valid_and_different_and_settle_in_many_steps(appliance, after_another):
    assert_well_told(tell_stories(in_gemkiln(appliance), SEEDS, after_another=after_another))


@pytest.mark.slow
def test_so_are_those_of_transformers():
    assert_well_told(tell_stories(in_transformers(starter.CHECKPOINT), SEEDS))


@pytest.mark.slow
def test_so_are_those_on_a_gpu(either_gpu, tmp_path):
    export(str(starter.CHECKPOINT), tmp_path / "q4", "q4", target="cuda")
    with Appliance(tmp_path / "q4", context=256) as on_gpu:
        assert_well_told(tell_stories(in_gemkiln(on_gpu), SEEDS))


def test_a_wider_entropy_bound_takes_fewer_steps_and_spoils_stories(appliance):
    usual, hasty = (
        tell_stories(in_gemkiln(appliance, **options), 20)
        for options in ({}, {"entropy_bound": 100, "max_steps": 2})
    )
    assert hasty.steps < usual.steps
    assert hasty.valid < usual.valid / 2


def test_a_draft_changes_and_its_entropy_falls_from_step_to_step(appliance):
    events = appliance.stream("Tell me a story", seed=0)
    steps = [event for event in events if isinstance(event, Step) and not event.canvas_index]
    assert len({tuple(step.draft) for step in steps}) >= 5
    first, middle, last = (sum(steps[n].entropy) for n in (0, len(steps) // 2, -1))
    assert first > middle > last


def test_left_to_right_it_tells_the_same_story_with_and_without_drafts(appliance):
    def told(drafts):
        options = {"mode": "autoregressive", "draft_tokens": drafts}
        return [appliance.chat("Tell me a story", seed=n, **options).text for n in range(20)]

    plain = told(0)
    assert sum(map(is_story, plain)) >= 18
    assert told(4) == plain


def test_it_reads_held_out_stories(appliance):
    assert share_read_rightly(appliance, 100) >= 0.9
