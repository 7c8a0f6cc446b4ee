"""Lays a matrix out as ONNX Runtime's QMoE takes it: by rows, with the scales in a tensor apart."""

from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from gemkiln.bundle.contract import EXPERT_BLOCK, EXPERT_TILE
from gemkiln_export.weights.packing import WEIGHTS_AT_ONCE
from gemkiln_export.weights.quantize import Floats, quantize_int4, quantize_int8


def tiled(size: int) -> int:
    return size + -size % EXPERT_TILE


def padded(array: Floats) -> Floats:
    padding = [(0, tiled(size) - size) for size in array.shape]
    return np.pad(array, padding) if any(after for _, after in padding) else array


def interleaved(gate: Floats, up: Floats) -> Floats:
    return np.stack([gate, up], axis=1).reshape(-1, gate.shape[1])


def quantized(
    matrix: Floats, bits: int, importance: Floats | None = None
) -> tuple[NDArray[Any], NDArray[Any]]:
    """Codes offset by half their range, with an even input in the low nibble; and bf16 scales."""
    outputs, inputs = matrix.shape
    blocks, step = inputs // EXPERT_BLOCK, max(1, WEIGHTS_AT_ONCE // inputs)
    if importance is not None:
        importance = np.tile(importance.reshape(blocks, EXPERT_BLOCK).T, step)
    codes = np.empty(matrix.shape, np.uint8)
    scales = np.empty((outputs, blocks), ml_dtypes.bfloat16)
    for first in range(0, outputs, step):
        rows = slice(first, first + step)
        columns = np.ascontiguousarray(matrix[rows].reshape(-1, EXPERT_BLOCK).T)
        weights = None if importance is None else importance[:, : columns.shape[1]]
        signed, steps = quantize_int4(columns, weights) if bits == 4 else quantize_int8(columns)
        codes[rows] = (signed + np.float32(1 << bits - 1)).astype(np.uint8).T.reshape(-1, inputs)
        scales[rows] = steps.reshape(-1, blocks)
    return codes[:, ::2] | codes[:, 1::2] << 4 if bits == 4 else codes, scales
