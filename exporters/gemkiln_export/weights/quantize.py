"""Block quantisers. Each column of a `[32, blocks]` array is one block with one bf16 scale."""

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from gemkiln_export.weights.grid import NEGLIGIBLE, find_steps

Floats = NDArray[np.float32]

# A block's largest weight is tried this many steps from zero: below 8 wastes range, above clips
# it. On normal weights, 31 candidates leave only 0.4% less error than these five.
INT4_REACHES = (8.0, 7.0, 7.5, 8.5, 9.0)


def quantize(
    blocks: Floats, bits: int, importance: Floats | None = None, steps: Floats | None = None
) -> tuple[Floats, Floats]:
    """Codes and scales. A block that already lies on an int4 grid keeps its codes, at either width.

    `steps` are the scales that a release states for its blocks, with NaN where it states none.
    """
    steps = find_steps(blocks) if steps is None else steps
    if steps is not None and not np.isnan(steps).any():
        return _round(blocks, _inverse(steps), -8, 7), _as_bf16(steps)
    codes, scales = quantize_int4(blocks, importance) if bits == 4 else quantize_int8(blocks)
    if steps is not None:
        kept = ~np.isnan(steps)
        codes[:, kept], scales[kept] = quantize(blocks[:, kept], bits, steps=steps[kept])
    return codes, scales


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
