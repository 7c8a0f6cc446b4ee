"""Recognises blocks of 16-bit weights that are int4 codes times a scale, as a QAT release's are.

Each column of a `[32, blocks]` array is one block.
"""

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]

# A trained scale need not send a block's largest weight to the largest code, so each is tried.
LARGEST_CODES = np.arange(1, 9, dtype=np.float32)
# Rounding to bf16 has moved a weight, and the largest that it is compared with, by up to 2^-8 each.
TOLERANCE = np.float32(1.01 * 2**-7)
# So many blocks decide whether the rest are examined, which keeps other checkpoints quick.
PROBED_BLOCKS = 8
NEGLIGIBLE = np.float32(1e-30)


def find_steps(blocks: Floats) -> Floats | None:
    """Each block's scale, or NaN if it has none. None if the sample holds no block on a grid."""
    sample = _by_peak(blocks[:, :: max(1, blocks.shape[1] // PROBED_BLOCKS)])
    if not _is_whole(sample * LARGEST_CODES[:, None, None]).any():
        return None
    unit = _by_peak(blocks)
    steps = np.full(blocks.shape[1], np.nan, np.float32)
    for largest in LARGEST_CODES:
        # A few weights rule most blocks out.
        likely = np.flatnonzero(np.isnan(steps) & _is_whole(unit[:4] * largest))
        scaled = unit[:, likely] * largest
        fits = _is_whole(scaled)
        codes, found = np.rint(scaled[:, fits]), likely[fits]
        fitted = _fitted(codes, blocks[:, found])
        steps[found] = fitted if largest == 8 else np.abs(fitted)  # only -8 fixes the sign
    return steps


def _fitted(codes: Floats, blocks: Floats) -> Floats:
    """The scale in bf16 that gives a block's very weights, or else the least-squares one."""
    fitted = np.asarray((codes * blocks).sum(axis=0) / np.square(codes).sum(axis=0), np.float32)
    # The weights' own rounding can move the fit to a neighbour of the scale that made them.
    nearest = fitted.astype(ml_dtypes.bfloat16).view(np.int16)
    for offset in (-1, 1, 0):
        scales = (nearest + offset).view(ml_dtypes.bfloat16).astype(np.float32)
        is_exact = ((codes * scales).astype(ml_dtypes.bfloat16) == blocks).all(axis=0)
        fitted[is_exact] = scales[is_exact]
    return fitted


def _by_peak(blocks: Floats) -> Floats:
    """Scaled so that each block's largest weight is -1. A block of zeros becomes NaN."""
    high, low = blocks.max(axis=0), blocks.min(axis=0)
    peaks = np.where(high > -low, -high, -low)
    return np.asarray(blocks / np.where(np.abs(peaks) > NEGLIGIBLE, peaks, np.nan), np.float32)


def _is_whole(scaled: Floats) -> NDArray[np.bool_]:
    codes = np.minimum(np.rint(scaled), np.float32(7))
    return np.asarray((np.abs(scaled - codes) <= TOLERANCE * np.abs(codes)).all(axis=-2))
