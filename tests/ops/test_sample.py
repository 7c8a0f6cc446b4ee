import numpy as np
import pytest
import torch
from scipy import special, stats
from transformers import TopKLogitsWarper, TopPLogitsWarper

from gemkiln.bundle.contract import DROPPED_MASS
from gemkiln.runner import noise
from gemkiln_export.weights.packing import Format, pack
from tests.support.operators import BF16, run_operator

USUAL_SHORTCUTS = ""


def screen_of(table):
    return pack(table.astype(np.float32), Format.INT4)


def sample(hidden, table, *, cap=30.0, bf16=0, counters=None, kernels=True, threads=2, **given):
    rows = len(hidden)
    settings = {"temperature": 0.7, "draw": 0.7, "top_k": 0, "top_p": 1, "dropped": 0} | given
    options = {
        "kernels": kernels,
        "threads": threads,
        "shortcuts": given.get("shortcuts", USUAL_SHORTCUTS),
    }

    def column(name, dtype=np.float32):
        return np.broadcast_to(np.asarray(settings[name], dtype), rows)

    if counters is None:
        counters = noise.counters(1, "draw", 1, range(rows))
    inputs = [hidden, table, column("temperature"), column("draw"), column("top_k", np.int32)]
    inputs += [column("top_p"), counters, column("dropped")]
    if table.dtype == BF16 and given.get("screened", True) and kernels:
        inputs.append(screen_of(table))
    types = [np.int32, np.int32, np.float32, np.float32]
    return run_operator("Sample", inputs, types, soft_cap=cap, allow_bf16=bf16, **options)


def problem(rows, tokens, width, dtype=np.float32, spread=4.0):
    random = np.random.default_rng(tokens)
    hidden = random.standard_normal((rows, width), np.float32) * np.float32(spread)
    return hidden, (random.standard_normal((tokens, width)) / width**0.5).astype(dtype)


def exact_logits(hidden, table, cap=30.0):
    logits = hidden.astype(np.float64) @ table.astype(np.float64).T
    return cap * np.tanh(logits / cap) if cap else logits


def assert_exact(hidden, table, cap=30.0, **options):
    logits = exact_logits(hidden, table, cap)
    probabilities = special.softmax(logits / 0.7, axis=1)
    argmax, _, entropy, soft = sample(hidden, table, cap=cap, **options)
    np.testing.assert_array_equal(argmax, logits.argmax(axis=1))
    np.testing.assert_allclose(entropy, stats.entropy(probabilities, axis=1), atol=1e-4)
    np.testing.assert_allclose(soft, probabilities @ table.astype(np.float64), atol=2e-5)


@pytest.mark.parametrize("dtype", [np.float32, BF16], ids=["fp32", "bf16"])
@pytest.mark.parametrize("shape", [(1, 5, 3), (300, 1031, 53), (33, 7000, 900)])
def test_entropy_argmax_and_soft_embedding_are_exact(instruction_set, dtype, shape):
    assert_exact(*problem(*shape, dtype))


@pytest.mark.parametrize("kernels", [True, False], ids=["kernel", "body"])
@pytest.mark.parametrize("cap", [0.0, 5.0])
def test_the_soft_cap_is_an_attribute(kernels, cap):
    assert_exact(*problem(9, 700, 40), cap=cap, kernels=kernels)


def test_bf16_products_only_round_the_hidden_states(instruction_set):
    hidden, table = problem(70, 1031, 54, BF16)
    assert_exact(hidden.astype(BF16).astype(np.float32), table, bf16=1, shortcuts="bf16_head")


def test_without_shortcuts_nothing_is_rounded_or_dropped(instruction_set):
    assert_exact(*problem(9, 9000, 54, BF16), bf16=1, dropped=0.01, shortcuts="none")


def awkward_problem(tokens):
    """From flat rows to sure ones, with outlier channels, uneven embeddings and a common mean."""
    hidden, table = problem(48, tokens, 150, spread=1)
    random = np.random.default_rng(0)
    hidden[::2, random.choice(150, 3)] *= 8
    hidden *= np.geomspace(0.05, 12, 48, dtype=np.float32)[:, None]
    table = table * random.lognormal(0, 0.2, (tokens, 1)) + 0.3 * table[0]
    return hidden, table.astype(BF16), np.resize([0.4, 0.6, 0.8], 48)


@pytest.mark.parametrize(
    "shortcuts",
    ["int4_head", "int8_head", "bf16_head", "sparse_embedding", "bf16_embedding", USUAL_SHORTCUTS],
)
def test_a_shortcut_keeps_entropy_and_soft_embedding_within_one_percent(instruction_set, shortcuts):
    hidden, table, temperature = awkward_problem(20_001)
    options = {"bf16": 1, "dropped": DROPPED_MASS, "temperature": temperature, "draw": temperature}
    exact, quick = (sample(hidden, table, shortcuts=s, **options) for s in ("none", shortcuts))
    assert exact[2].min() < 0.05 and exact[2].max() > 9.5
    np.testing.assert_array_equal(quick[0], exact[0])
    assert (quick[1] == exact[1]).mean() > 0.95
    assert (np.abs(quick[2] - exact[2]) <= np.maximum(0.01 * exact[2], 0.0005)).all()
    errors = np.linalg.norm(quick[3] - exact[3], axis=1) / np.linalg.norm(exact[3], axis=1)
    assert errors.max() <= 0.01
    taken = instruction_set == "avx512-bf16" or not shortcuts.startswith("bf16")
    assert errors.any() == taken


@pytest.mark.parametrize("given", [{"screened": False}, {"draw": 1.5}], ids=str)
def test_without_a_screen_or_for_a_hot_draw_the_head_starts_in_int8(given):
    hidden, table = problem(9, 9000, 54, BF16)
    usual, in_int8 = (
        sample(hidden, table, bf16=1, shortcuts=s, **given)
        for s in ("int4_head,int8_head", "int8_head")
    )
    np.testing.assert_array_equal(usual[2], in_int8[2])
    assert (sample(hidden, table, bf16=1, shortcuts="int4_head,int8_head")[2] != in_int8[2]).any()


def test_an_unknown_shortcut_is_refused():
    with pytest.raises(Exception, match=r"GEMKILN_SHORTCUTS.*fast"):
        sample(*problem(1, 5, 3), shortcuts="int8_head,fast")


SHAPINGS = [
    {},
    {"draw": 1.5},
    {"draw": 1.5, "top_k": 12},
    {"top_p": 0.8},
    {"draw": 2.0, "top_k": 40, "top_p": 0.7},
]


@pytest.mark.parametrize("shaping", SHAPINGS, ids=str)
def test_draws_follow_the_distribution_that_transformers_draws_from(instruction_set, shaping):
    draws = 20_000
    hidden, table = problem(1, 1300, 8, spread=1.5)
    scores = torch.tensor(exact_logits(hidden, table) / shaping.get("draw", 0.7))
    if "top_k" in shaping:
        scores = TopKLogitsWarper(shaping["top_k"])(None, scores)
    if "top_p" in shaping:
        scores = TopPLogitsWarper(shaping["top_p"])(None, scores)
    expected = draws * scores.softmax(1)[0].numpy()
    counts = np.bincount(
        sample(hidden.repeat(draws, 0), table, dropped=1, **shaping)[1], minlength=1300
    )
    assert not counts[expected == 0].any()
    common = expected >= 10
    rare = ~common & (expected > 0)
    pooled = [
        np.append(x[common], [x[rare].sum()] if rare.any() else []) for x in (counts, expected)
    ]
    assert common.sum() >= 10
    assert stats.chisquare(*pooled).pvalue > 1e-3


@pytest.mark.parametrize("shaping", [*SHAPINGS, {"draw": 0}, {"top_k": 5000}], ids=str)
def test_the_standard_body_draws_the_same_tokens(shaping):
    hidden, table = problem(200, 1300, 24, BF16, spread=2)
    kernel, body = (sample(hidden, table, kernels=flag, **shaping) for flag in (True, False))
    np.testing.assert_array_equal(kernel[1], body[1])


def test_shaping_the_draw_leaves_entropy_and_soft_embedding_on_the_schedule():
    hidden, table = problem(50, 700, 16, spread=1)
    plain = sample(hidden, table)
    for greedy in ({"draw": 0}, {"top_k": 1}, {"top_p": 1e-6}):
        argmax, drawn, entropy, soft = sample(hidden, table, **greedy)
        np.testing.assert_array_equal(drawn, argmax)
        np.testing.assert_array_equal(entropy, plain[2])
        np.testing.assert_array_equal(soft, plain[3])
    assert (plain[0] != plain[1]).mean() > 0.5


@pytest.mark.parametrize("spread", [0.1, 2, 4, 8])
def test_the_soft_embedding_drops_no_more_mass_than_allowed(instruction_set, spread):
    hidden, table = problem(20, 40_000, 16, spread=spread)
    hidden[:, 0], table[:, 0] = 0, 1  # this column then adds up the mass that was kept
    kept = sample(hidden, table, dropped=DROPPED_MASS)[3][:, 0]
    assert kept.min() >= 1 - DROPPED_MASS - 1e-5
    probabilities = special.softmax(exact_logits(hidden, table) / 0.7, axis=1)
    near_top = probabilities >= np.exp(-9.99) * probabilities.max(axis=1, keepdims=True)
    assert (kept >= (probabilities * near_top).sum(axis=1) - 1e-5).all()
    if spread == 4:
        assert kept.mean() < 1 - DROPPED_MASS / 10


def test_a_row_is_bitwise_the_same_in_any_company(instruction_set):
    hidden, table = problem(270, 3000, 48, BF16)
    hidden[::3] /= 8  # flat rows take other paths
    counters = noise.counters(5, "draw", 2, range(270))
    options = {"bf16": 1, "dropped": DROPPED_MASS}
    together = sample(hidden, table, counters=counters, threads=3, **options)
    for rows in (slice(6, 7), slice(7, 8), slice(240, 270)):
        alone = sample(hidden[rows], table, counters=counters[rows], threads=1, **options)
        for part, whole in zip(alone, together, strict=True):
            np.testing.assert_array_equal(part, whole[rows])


@pytest.mark.parametrize("shaping", [{}, {"top_k": 3, "top_p": 0.5}, {"bf16": 1}], ids=str)
def test_nan_shows_in_that_rows_entropy_and_ids_stay_valid(instruction_set, shaping):
    hidden, table = problem(3, 700, 16, BF16 if "bf16" in shaping else np.float32)
    hidden[1, 2] = np.nan
    argmax, drawn, entropy, _ = sample(hidden, table, dropped=DROPPED_MASS, **shaping)
    assert np.isnan(entropy).tolist() == [False, True, False]
    assert all(0 <= token < 700 for token in (*argmax, *drawn))


def test_a_logit_of_minus_infinity_leaves_the_entropy_finite(instruction_set):
    table = np.array([[0], [0], [-np.inf]], np.float32)
    _, drawn, entropy, _ = sample(np.ones((50, 1), np.float32), table, cap=0.0, dropped=1)
    np.testing.assert_allclose(entropy, np.log(2), rtol=1e-6)
    assert set(drawn) == {0, 1}
