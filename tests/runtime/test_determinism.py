"""On the CPU a seed gives one reply, bit for bit, however the work is cut up."""

import numpy as np
import pytest

from gemkiln import Appliance, Step
from gemkiln.bundle.folder import open_bundle
from gemkiln.runtime import noise
from gemkiln.runtime.pages import PagePool, PageTable
from gemkiln.runtime.runner import Runner
from gemkiln.runtime.segments import CanvasPass, Chunk, Sampling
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


@precisions
def test_sequences_that_share_a_batch_get_their_solo_results(bundles, precision):
    sizes = {"sliding": 20, "global": 20}
    runner, pool = Runner(open_bundle(bundles("ragged", precision)), sizes, 2), PagePool(sizes)

    def sequence(length, canvas):
        table = PageTable(pool, 70)
        table.prepare(0, length)
        ids = noise.random_tokens(length, 1, range(length + canvas), 1031)
        counters = noise.counters(length, "draw", 1, range(canvas))
        sampling = Sampling(0.8, length / 100, length % 7, 1.0, counters, True)
        return Chunk(table, 0, ids[:length]), CanvasPass(
            table, length, ids[length:], None, sampling
        )

    shapes = [(150, 21), (9, 70), (64, 1)]
    alone = []
    for chunk, canvas in (sequence(*shape) for shape in shapes):
        runner.run([chunk])
        alone += runner.run([canvas])
    (chunk_a, canvas_a), (chunk_b, canvas_b), (chunk_c, canvas_c) = (sequence(*s) for s in shapes)
    runner.run([chunk_b, chunk_a])
    together = runner.run([canvas_a, chunk_c, canvas_b]) + runner.run([canvas_c, canvas_a])[:1]
    for solo, shared in zip(alone, together, strict=True):
        np.testing.assert_equal(vars(shared), vars(solo))
