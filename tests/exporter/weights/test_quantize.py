import numpy as np
import pytest
import torch

from gemkiln_export.reference.rounding import round_to_nearest
from gemkiln_export.weights.packing import Format, pack
from tests.support.operators import unpack

RANDOM = np.random.default_rng(0)
NORMAL = RANDOM.standard_normal((200, 1100), np.float32) / 50
HEAVY_TAILED = RANDOM.standard_t(4, (200, 1100)).astype(np.float32) / 50


def round_trip(matrix, form, importance=None):
    return unpack(pack(matrix, form, importance), form, *matrix.shape)


def squared_error(matrix, restored):
    return np.square(matrix - np.asarray(restored))


@pytest.mark.parametrize("matrix", [NORMAL, HEAVY_TAILED], ids=["normal", "heavy-tailed"])
def test_searched_scales_beat_both_plain_roundings(matrix):
    matrix = matrix[:, :1088]
    searched = squared_error(matrix, round_trip(matrix, Format.INT4)).mean()
    assert searched < 0.8 * squared_error(matrix, round_to_nearest(torch.tensor(matrix), 4)).mean()
    blocks = matrix.reshape(-1, 32)
    scales = np.take_along_axis(blocks, np.abs(blocks).argmax(1, keepdims=True), 1) / -8
    all_16_codes = np.clip(np.rint(blocks / scales), -8, 7) * scales
    assert searched < 0.95 * squared_error(blocks, all_16_codes).mean()


def test_important_inputs_get_less_error():
    importance = np.ones(1100, np.float32)
    importance[5::37] = 100
    even, weighted = (
        squared_error(NORMAL, round_trip(NORMAL, Format.INT4, given))
        for given in (None, importance)
    )
    assert (weighted * importance).mean() < 0.7 * (even * importance).mean()


def test_int8_is_within_half_a_step():
    error = np.abs(round_trip(HEAVY_TAILED, Format.INT8) - HEAVY_TAILED)[:, :1088].reshape(-1, 32)
    peaks = np.abs(HEAVY_TAILED[:, :1088]).reshape(-1, 32).max(axis=1, keepdims=True)
    assert (error <= peaks / 127 / 2 * 1.01).all()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("form, tolerance", [(Format.INT4, 0.1), (Format.INT8, 0.01)])
@pytest.mark.parametrize("size", [0, 1e-20, 1e-6, 1e20])
def test_zero_tiny_and_huge_weights_keep_their_relative_error(form, tolerance, size):
    matrix = NORMAL * np.float32(size)
    error = np.linalg.norm(round_trip(matrix, form) - matrix)
    assert error <= tolerance * np.linalg.norm(matrix.astype(np.float64))
