import numpy as np
import pytest

from gemkiln.runner import noise
from tests.ops.test_sample import (
    SHAPINGS,
    awkward_problem,
    exact_logits,
    problem,
    sample,
    screen_of,
)
from tests.support.operators import BF16, run_operator


def logits_of(hidden, table, cap=30.0, threads=2):
    return run_operator("Logits", [hidden, table], [np.float32], soft_cap=cap, threads=threads)[0]


def draw_settings(rows, tokens, allowed=None, first=0, **given):
    settings = {"draw": 0.7, "top_k": 0, "top_p": 1} | given
    types = {"draw": np.float32, "top_k": np.int32, "top_p": np.float32}
    columns = [np.full(rows, settings[name], dtype) for name, dtype in types.items()]
    flags = np.zeros((0, tokens), bool) if allowed is None else allowed
    words = np.packbits(np.pad(flags, ((0, 0), (0, -tokens % 32))), 1, "little").view(np.int32)
    return [*columns, noise.counters(1, "draw", 1, range(first, first + rows)), words]


def draw(logits, allowed=None, **given):
    settings = draw_settings(*logits.shape, allowed, **given)
    return run_operator("Draw", [logits, *settings], [np.int32])[0]


def screened_draw(hidden, table, allowed=None, screen=None, shortcuts="int4_head", **given):
    inputs = [hidden, table, screen_of(table) if screen is None else screen]
    inputs += draw_settings(len(hidden), len(table), allowed, **given)
    return run_operator("ScreenedDraw", inputs, [np.int32], shortcuts=shortcuts, soft_cap=30.0)[0]


@pytest.mark.parametrize("dtype", [np.float32, BF16], ids=["fp32", "bf16"])
@pytest.mark.parametrize(
    "shape, cap", [((1, 5, 3), 0.0), ((5, 1031, 53), 5.0), ((19, 700, 900), 30.0)]
)
def test_logits_are_exact(instruction_set, dtype, shape, cap):
    hidden, table = problem(*shape, dtype)
    np.testing.assert_allclose(
        logits_of(hidden, table, cap), exact_logits(hidden, table, cap), atol=3e-5
    )


def test_a_row_of_logits_is_bitwise_the_same_beside_any_number_of_drafts(instruction_set):
    hidden, table = problem(17, 1031, 75, BF16)
    together = logits_of(hidden, table, threads=3)
    for rows in range(1, 10):
        np.testing.assert_array_equal(
            logits_of(hidden[3 : 3 + rows], table, threads=1), together[3 : 3 + rows]
        )


@pytest.mark.parametrize("shaping", [*SHAPINGS, {"draw": 0}], ids=str)
def test_it_draws_what_the_canvas_sampler_draws(shaping):
    hidden, table = problem(200, 1300, 24, spread=2)
    np.testing.assert_array_equal(
        draw(logits_of(hidden, table), **shaping), sample(hidden, table, **shaping)[1]
    )


@pytest.mark.parametrize("shaping", [{}, {"draw": 0}, {"top_k": 5, "top_p": 0.9}], ids=str)
def test_a_mask_applies_before_the_draw_is_shaped(instruction_set, shaping):
    random = np.random.default_rng(0)
    logits = 30 * random.standard_normal((100, 1031), np.float32)
    allowed = random.random(logits.shape) < 0.02
    drawn = draw(logits, allowed, **shaping)
    assert allowed[range(100), drawn].all()
    np.testing.assert_array_equal(
        drawn, draw(np.where(allowed, logits, np.float32(-np.inf)), **shaping)
    )


@pytest.mark.parametrize("share", [None, 0.3, 0.002], ids=["free", "loose", "strict"])
@pytest.mark.parametrize(
    "shaping",
    [
        {"draw": 0},
        {"draw": 1, "top_k": 64, "top_p": 0.95},
        {"draw": 3, "top_k": 300},
        {"top_p": 0.9},
        {"draw": 0.01},
        {},
    ],
    ids=str,
)
def test_screening_draws_what_the_exact_logits_draw(share, shaping):
    hidden, table, _ = awkward_problem(12_001)
    allowed = share and np.random.default_rng(0).random((len(hidden), len(table))) < share
    exact = draw(logits_of(hidden, table), allowed, **shaping)
    np.testing.assert_array_equal(screened_draw(hidden, table, allowed, **shaping), exact)


def test_screening_trusts_the_screen_only_when_it_is_on(instruction_set):
    hidden, table = problem(1, 9000, 96, BF16)
    best = exact_logits(hidden, table).argmax()
    blind = table.copy()
    blind[best] = 0
    options = {"screen": screen_of(blind), "draw": 0}
    assert screened_draw(hidden, table, **options) != best
    assert screened_draw(hidden, table, shortcuts="none", **options) == best


def test_a_screened_row_draws_the_same_in_any_company_and_beside_a_nan(instruction_set):
    hidden, table, _ = awkward_problem(3000)
    hidden[20, 3] = np.nan
    together = screened_draw(hidden, table)
    assert 0 <= together[20] < 3000
    for first in (0, 21, 47):
        assert screened_draw(hidden[first:][:1], table, first=first) == together[first]
