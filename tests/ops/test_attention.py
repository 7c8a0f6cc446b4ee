import numpy as np
import pytest
from scipy.special import softmax

from gemkiln.backends.library import instruction_sets
from gemkiln.bundle.contract import PAGE_TOKENS as PAGE
from tests.support.operators import BF16, run_operator

cache_types = pytest.mark.parametrize("dtype", [np.float32, BF16], ids=["fp32", "bf16"])


class Batch:
    """A windowed chunk with a picture, a canvas, one decoded token, and a row that sees nothing.

    Pages are shuffled, and every slot that holds no key holds NaN.
    """

    cached = (100, 130, 63)

    def __init__(self, heads, kv_heads, size, dtype):
        random = np.random.default_rng(size)
        rows = [(p, 0, 1, p - 40, p + 1, 0, 0) for p in range(100, 140)]
        rows += [(p, 0, 1, min(p - 40, 140), 200, 0, 0) for p in range(140, 200)]
        rows += [(p, 1, 0, 70, 130, 100, 170) for p in range(130, 200)]
        rows += [(63, 2, 1, 0, 64, 0, 0), (0, 2, 0, 0, 0, 0, 0)]
        self.rows, self.dtype = np.array(rows, np.int32), dtype
        self.queries = random.standard_normal((len(rows), heads, size), np.float32) / size**0.25
        self.fresh = random.standard_normal((2, len(rows), kv_heads, size), np.float32)
        self.table = random.permutation(12).reshape(3, 4).astype(np.int32)
        self.slots = np.full((2, 12, PAGE, kv_heads, size), np.nan, dtype)
        for sequence, length in enumerate(self.cached):
            past = random.standard_normal((2, length, kv_heads, size))
            self.slots[:, *self.place(sequence, np.arange(length))] = past
        self.table[1, 0] = -1

    def place(self, sequence, positions):
        return self.table[sequence, positions // PAGE], positions % PAGE

    def run(self, rows=slice(None), slots=None, **options):
        keys, values = self.slots if slots is None else slots
        data = self.rows[rows]
        inputs = [self.queries[rows], *self.fresh[:, rows]]
        inputs += [keys.transpose(0, 2, 3, 1), values.transpose(0, 2, 1, 3), self.table]
        inputs += [*data[:, :3].T, data[:, 3:]]
        types = [np.float32, self.dtype, self.dtype]
        mixed, keys, values = run_operator("MaskedAttention", inputs, types, **options)
        return mixed, np.stack([keys.transpose(0, 3, 1, 2), values.transpose(0, 2, 1, 3)])

    def expected(self):
        slots, fresh = self.slots.copy(), self.fresh.astype(self.dtype)
        for row, (position, sequence, writes, *_) in enumerate(self.rows):
            if writes:
                slots[:, *self.place(sequence, position)] = fresh[:, row]
        mixed = np.zeros(self.queries.shape)
        for row, (_, sequence, _, begin, end, first, last) in enumerate(self.rows[:-1]):
            seen = [slots[:, *self.place(sequence, np.arange(begin, end))], fresh[:, first:last]]
            seen = np.concatenate(seen, axis=1).astype(np.float64)
            keys, values = seen.repeat(mixed.shape[1] // seen.shape[2], axis=2)
            weights = softmax(np.einsum("hd,khd->hk", self.queries[row], keys), axis=1)
            mixed[row] = np.einsum("hk,khd->hd", weights, values)
        return mixed.reshape(len(mixed), -1), slots


def assert_matches(batch, **options):
    (mixed, slots), (expected, expected_slots) = batch.run(**options), batch.expected()
    np.testing.assert_allclose(mixed, expected, atol=5e-5)
    np.testing.assert_array_equal(slots.astype(np.float32), expected_slots.astype(np.float32))


@cache_types
@pytest.mark.parametrize("shape", [(4, 2, 256), (8, 1, 512), (3, 3, 72), (2, 1, 7)])
def test_the_kernel_is_masked_softmax_attention(instruction_set, dtype, shape):
    assert_matches(Batch(*shape, dtype))


@pytest.mark.parametrize("shape", [(4, 2, 256), (8, 1, 512), (3, 3, 72), (2, 1, 7), (1, 1, 40)])
def test_16_bit_integers_err_less_than_the_caches_rounding_and_only_in_a_canvas(shape):
    batch = Batch(*shape, BF16)
    (mixed, _), (plain, _) = batch.run(shortcuts="int16_canvas"), batch.run()
    unrounded, _ = Batch(*shape, np.float32).run()
    ours, caches = (np.linalg.norm((x - plain)[100:170]) for x in (mixed, unrounded))
    assert ours < caches / 4
    changed = np.flatnonzero((mixed != plain).any(axis=1)).tolist()
    assert changed == ([*range(100, 170)] if "avx512" in instruction_sets() else [])


@pytest.mark.parametrize("part", [0, 1], ids=["key", "value"])
def test_in_16_bit_integers_a_nan_reaches_only_the_rows_that_see_it(part):
    batch = Batch(2, 1, 8, BF16)
    batch.fresh[part, 120] = np.nan
    mixed, _ = batch.run(shortcuts="int16_canvas")
    assert np.flatnonzero(np.isnan(mixed).any(axis=1)).tolist() == [*range(100, 170)]


@pytest.mark.parametrize("sharpness", [0, 1, 30])
def test_the_towers_attention_is_within_its_bound_on_any_number_of_threads(sharpness):
    random, rows = np.random.default_rng(0), 333
    queries, keys, values = random.standard_normal((3, rows, 2, 72), np.float32)
    values[..., 5] *= 100  # an outlier channel must not cost the others their bits
    caches = [np.zeros((0, 2, 72, PAGE), BF16), np.zeros((0, 2, PAGE, 72), BF16)]
    data = [np.zeros((1, 0), np.int32), *np.zeros((3, rows), np.int32)]
    visible = np.tile(np.int32([0, 0, 0, rows]), (rows, 1))
    inputs = [queries * np.float32(sharpness / 72**0.5), keys, values, *caches, *data, visible]

    def run(**options):
        return run_operator("MaskedAttention", inputs, [np.float32, BF16, BF16], **options)[0]

    exact, quick = run(), run(shortcuts="int16_tower")
    channels = np.linalg.norm(values.reshape(rows, -1), axis=0)
    assert (np.linalg.norm(quick - exact, axis=0) <= 2**-9 * channels).all()
    assert (quick != exact).any() == ("avx512" in instruction_sets())
    np.testing.assert_array_equal(run(shortcuts="int16_tower", threads=1), quick)
    np.testing.assert_array_equal(run(shortcuts=""), exact)  # it is not among the usual ones


def in_8_bits(x):
    """Codes and scales, a scale for each head of each token."""
    peaks = np.abs(x).max(-1, keepdims=True)
    return np.nan_to_num(np.rint(x * (np.float32(127) / peaks))), peaks / np.float32(127)


@pytest.mark.parametrize("shape", [(4, 2, 256), (3, 3, 72), (2, 1, 7)])
def test_an_int8_cache_is_attention_over_the_rounded_keys_and_values(instruction_set, shape):
    batch = Batch(*shape, np.float32)

    def pages(slots, order):
        codes, scales = (part.transpose(order) for part in in_8_bits(slots))
        parts = [
            np.ascontiguousarray(part).reshape(12, shape[1], -1).view(np.int8)
            for part in (codes.astype(np.int8), scales)
        ]
        return np.concatenate(parts, axis=2)

    keys = pages(batch.slots[0], (0, 2, 3, 1)).reshape(12, shape[1], -1, PAGE)
    values = pages(batch.slots[1], (0, 2, 1, 3)).reshape(12, shape[1], PAGE, -1)
    inputs = [
        batch.queries,
        *batch.fresh,
        keys,
        values,
        batch.table,
        *batch.rows[:, :3].T,
        batch.rows[:, 3:],
    ]
    mixed, *_ = run_operator("MaskedAttention", inputs, [np.float32, np.int8, np.int8])
    exact, writes = batch.expected()[0], batch.rows[:, 2] == 1
    batch.slots = np.multiply(*in_8_bits(batch.slots))
    batch.fresh[:, writes] = np.multiply(*in_8_bits(batch.fresh[:, writes]))
    np.testing.assert_allclose(mixed, batch.expected()[0], atol=5e-5)
    assert 1e-3 < np.linalg.norm(mixed - exact) / np.linalg.norm(exact) < 0.03


@cache_types
def test_the_standard_body_is_the_same_function(dtype):
    assert_matches(Batch(4, 2, 24, dtype), kernels=False)


@pytest.mark.parametrize(
    "dtype, shortcuts", [(np.float32, "none"), (BF16, "none"), (BF16, "int16_canvas")]
)
@pytest.mark.parametrize("cut", [1, 27, 28, 40])
def test_rows_are_bitwise_the_same_in_any_chunking(instruction_set, dtype, shortcuts, cut):
    batch = Batch(4, 2, 40, dtype)
    whole, _ = batch.run(shortcuts=shortcuts)
    first, slots = batch.run(slice(0, cut), threads=1, shortcuts=shortcuts)
    second, _ = batch.run(slice(cut, 100), slots, threads=3, shortcuts=shortcuts)
    np.testing.assert_array_equal(np.concatenate([first, second]), whole[:100])


@pytest.mark.parametrize(
    "row, column, value, message",
    [
        (100, 3, 10, "sequence 1 has no page for position 0"),
        (170, 4, 5000, "sequence 2 has no page for position 256"),
        (170, 0, -1, "sequence 2 has no page for position -1"),
        (170, 1, 3, "sequence 3 has no page"),
        (100, 6, 173, "row 100 has a range out of bounds"),
        (0, 3, -1, "row 0 has a range out of bounds"),
    ],
)
def test_row_data_that_points_outside_is_refused(row, column, value, message):
    batch = Batch(2, 1, 8, np.float32)
    batch.rows[row, column] = value
    with pytest.raises(Exception, match=message):
        batch.run()


@cache_types
@pytest.mark.parametrize("shape", [(4, 2, 256), (3, 3, 7)])
def test_shared_attention_reads_what_masked_attention_wrote(instruction_set, dtype, shape):
    batch, rows = Batch(*shape, dtype), [0, 50, 170]
    mixed, (keys, values) = batch.run()
    inputs = [batch.queries[rows], keys.transpose(0, 2, 3, 1), values.transpose(0, 2, 1, 3)]
    inputs += [batch.table[batch.rows[rows, 1]], batch.rows[rows, 3:5]]
    [shared] = run_operator("SharedAttention", inputs, [np.float32])
    np.testing.assert_array_equal(shared, mixed[rows])
