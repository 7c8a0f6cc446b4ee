"""Block quantisers. Each column of a `[32, blocks]` array is one block with one bf16 scale."""

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]

# A block's largest weight is tried this many steps from zero: below 8 wastes range, above clips
# it. On normal weights, 31 candidates leave only 0.4% less error than these five.
INT4_REACHES = (8.0, 7.0, 7.5, 8.5, 9.0)
NEGLIGIBLE = np.float32(1e-30)


def quantize_int8(blocks: Floats) -> tuple[Floats, Floats]:
    """Whole-number codes in [-127, 127], and scales."""
    # The margin keeps a scale that rounds down from clipping the largest weight.
    scales = _as_bf16(np.abs(blocks).max(axis=0) * np.float32((1 + 2**-8) / 127))
    return _round(blocks, _inverse(scales), -127, 127), scales


def quantize_int4(blocks: Floats, importance: Floats | None = None) -> tuple[Floats, Floats]:
    """Whole-number codes in [-8, 7], and the scales that leave the least weighted squared error.

    A scale takes the sign that sends the block's largest weight to the longer, negative side.
    """
    high, low = blocks.max(axis=0), blocks.min(axis=0)
    peaks = np.where(high > -low, -high, -low)
    unit = blocks * _inverse(peaks)
    codes, weighted = np.empty_like(unit), np.empty_like(unit)
    best_fit, best_step = np.zeros_like(peaks), np.zeros_like(peaks)
    for reach in INT4_REACHES:
        _round(unit, np.float32(reach), -8, 7, out=codes)
        counted = codes if importance is None else np.multiply(codes, importance, out=weighted)
        # For fixed codes the best step is their least-squares fit, which removes `fit` of error.
        overlap = np.einsum("kb,kb->b", counted, unit)
        step = overlap / np.maximum(np.einsum("kb,kb->b", counted, codes), NEGLIGIBLE)
        fit = step * overlap
        best_step = np.where(fit > best_fit, step, best_step)
        best_fit = np.maximum(fit, best_fit)
    scales = _as_bf16(best_step * peaks)
    return _round(blocks, _inverse(scales), -8, 7, out=codes), scales


def importance_after(norm_weight: Floats) -> Floats:
    """A channel that a norm amplifies multiplies its weights' error. The mean keeps every channel
    in view, since the activations' own sizes are unknown here.
    """
    energy = np.square(norm_weight)
    return (energy / (energy.mean() or 1) + 1).astype(np.float32)


def _round(
    values: Floats, factor: Floats | np.float32, low: int, high: int, out: Floats | None = None
) -> Floats:
    codes: Floats = np.multiply(values, factor, out=out)
    np.rint(codes, out=codes)
    return codes.clip(np.float32(low), np.float32(high), out=codes)


def _inverse(values: Floats) -> Floats:
    inverse = np.zeros_like(values)
    np.divide(1, values, out=inverse, where=np.abs(values) > NEGLIGIBLE)
    return inverse


def _as_bf16(values: Floats) -> Floats:
    return values.astype(ml_dtypes.bfloat16).astype(np.float32)
