import numpy as np
import pytest
from scipy.special import softmax

from gemkiln_export.weights.packing import Format, pack, pack_gated
from tests.support.operators import as_multiplied, run_operator, unpack

formats = pytest.mark.parametrize("form", Format, ids=lambda form: form.name)


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def linear(x, packed, columns):
    return run_operator("Linear", [x, packed], [np.float32], columns=columns)[0]


@formats
@pytest.mark.parametrize(
    "rows, outputs, inputs", [(1, 32, 32), (13, 45, 70), (137, 96, 288), (2, 32, 550)]
)
def test_linear_is_the_product_of_what_was_packed(instruction_set, form, rows, outputs, inputs):
    x, packed = normal(rows, inputs), pack(normal(outputs, inputs, seed=1), form)
    x[:, 3] *= 40
    expected = as_multiplied(x, form) @ unpack(packed, form, outputs, inputs).T
    np.testing.assert_allclose(linear(x, packed, outputs), expected, atol=5e-4)


@pytest.mark.parametrize("form", [Format.INT4, Format.INT8])
def test_the_largest_codes_do_not_saturate(instruction_set, form):
    signs = np.array([[1], [-1]], np.float32)
    packed = pack(np.ones((32, 64), np.float32) * np.tile(signs, (16, 1)), form)
    x = np.ones((2, 64), np.float32) * signs
    np.testing.assert_allclose(linear(x, packed, 32), x @ unpack(packed, form, 32, 64).T, rtol=1e-6)


@formats
@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_a_bad_value_spoils_its_own_row_and_no_other(instruction_set, form, poison):
    x, packed = normal(5, 64), pack(normal(32, 64), form)
    clean = linear(x, packed, 32)
    x[2, 40] = poison
    spoiled = linear(x, packed, 32)
    assert not np.isfinite(spoiled[2]).any()
    np.testing.assert_array_equal(np.delete(spoiled, 2, 0), np.delete(clean, 2, 0))


def test_weights_of_the_wrong_shape_are_refused():
    with pytest.raises(Exception, match=r"input 1 has shape \[1, 3, 576\], not \[1, 2, any\]"):
        linear(normal(2, 64), pack(normal(32, 96), Format.INT4), 32)


class Mixture:
    def __init__(self, form, rows, width=70, inner=45, experts=6):
        self.form, self.width, self.inner = form, width, inner
        self.x, self.logits = normal(rows, width), normal(rows, experts)
        self.logits[:, 1] += 3  # more rows than one tile holds
        self.logits[:, 4] -= 99  # and an expert without any
        self.scales = 1 + normal(experts) / 4
        gates, ups = normal(2, experts, inner, width) / width**0.5
        self.gate_up = np.stack([pack_gated(*pair, form) for pair in zip(gates, ups, strict=True)])
        self.down = np.stack([pack(w / inner**0.5, form) for w in normal(experts, width, inner)])

    def run(self, rows=slice(None), threads=2):
        inputs = [self.x[rows], self.gate_up, self.down, self.logits[rows], self.scales]
        return run_operator("Experts", inputs, [np.float32, np.int32], top_k=2, threads=threads)

    def expert(self, index):
        x = as_multiplied(self.x, self.form)
        gate, up = (
            x @ unpack(self.gate_up[index, half::2], self.form, self.inner, self.width).T
            for half in (0, 1)
        )
        gelu = gate / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (gate + 0.044715 * gate**3)))
        down = unpack(self.down[index], self.form, self.width, self.inner)
        return as_multiplied(gelu * up, self.form) @ down.T


def assert_close(actual, expected):
    """An inner value on the edge between two int8 codes may round either way, in a few rows."""
    errors = np.abs(actual - expected).max(axis=1)
    assert np.quantile(errors, 0.95) < 1e-5
    assert errors.max() < 0.01


@formats
def test_experts_are_mixed_by_renormalised_and_scaled_weights(instruction_set, form):
    mixture = Mixture(form, rows=150)
    top = np.argsort(-mixture.logits, axis=1)[:, :2]
    weights = softmax(np.take_along_axis(mixture.logits, top, 1), axis=1) * mixture.scales[top]
    outputs = np.stack([mixture.expert(index) for index in range(6)])
    expected = (outputs[top, np.arange(150)[:, None]] * weights[..., None]).sum(axis=1)
    mixed, chosen = mixture.run()
    np.testing.assert_array_equal(chosen, top)
    assert_close(mixed, expected)


@formats
def test_the_gated_mlp_is_one_expert(instruction_set, form):
    mixture = Mixture(form, rows=150)
    inputs = [mixture.x, mixture.gate_up[:1], mixture.down[:1]]
    assert_close(run_operator("GatedMlp", inputs, [np.float32])[0], mixture.expert(0))


@formats
def test_a_rows_mixture_does_not_depend_on_its_company(instruction_set, form):
    mixture = Mixture(form, rows=150)
    together, _ = mixture.run(threads=3)
    for rows in (slice(0, 1), slice(5, 12), slice(100, 150)):
        np.testing.assert_array_equal(mixture.run(rows, threads=1)[0], together[rows])


def test_nan_router_logits_choose_real_experts_and_spoil_the_row():
    mixture = Mixture(Format.INT4, rows=3)
    mixture.logits[1] = np.nan
    mixed, chosen = mixture.run()
    assert set(chosen.flat) <= set(range(6))
    assert np.isnan(mixed).all(axis=1).tolist() == [False, True, False]


@formats
def test_rows_of_zeros_give_zeros_and_leave_the_others_as_they_were(form):
    mixture, unread = Mixture(form, rows=150), np.arange(150) % 7 != 3

    def outputs():
        one = [mixture.x, mixture.gate_up[:1], mixture.down[:1]]
        [dense] = run_operator("GatedMlp", one, [np.float32])
        return np.hstack([mixture.run()[0], dense, linear(mixture.x, mixture.gate_up[0], 100)])

    whole = outputs()
    mixture.x[unread] = 0
    np.testing.assert_array_equal(outputs(), np.where(unread[:, None], 0, whole))
    mixture.x[:] = 0
    assert not outputs().any()
