"""On the CPU a seed gives one reply, bit for bit, however the work is cut up."""

import pytest

from gemkiln import Appliance, Step
from tests.support.small_models import picture, prompt_of

precisions = pytest.mark.parametrize("precision", ["q4", "q8", "full"])


def run(appliance, seed=7):
    events = appliance.stream(
        prompt_of(200), [picture(30, 20)], image_tokens=70, max_tokens=42, max_steps=3, seed=seed
    )
    return [event for event in events if isinstance(event, Step)]


@precisions
def test_chunk_size_threads_and_earlier_requests_change_nothing(bundles, precision):
    with Appliance(bundles("ragged", precision)) as appliance:
        first = run(appliance)
        assert run(appliance, seed=8) != first
        assert run(appliance) == first
    for chunk_tokens, threads in [(1, 1), (37, 3), (64, 2)]:
        with Appliance(
            bundles("ragged", precision), chunk_tokens=chunk_tokens, threads=threads
        ) as appliance:
            assert run(appliance) == first


def test_the_seed_of_an_unseeded_reply_repeats_it(bundles):
    with Appliance(bundles()) as appliance:
        first, second = (appliance.chat("Hi", max_tokens=16) for _ in range(2))
        assert first.stats.seed != second.stats.seed
        assert (
            appliance.chat("Hi", max_tokens=16, seed=first.stats.seed).token_ids == first.token_ids
        )
