"""Lays a matrix out as ONNX Runtime's QMoE takes it: by rows, with the scales in a tensor apart."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import ml_dtypes
import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from gemkiln.bundle.contract import EXPERT_BLOCK, EXPERT_TILE
from gemkiln_export.checkpoint.inventory import Tensor
from gemkiln_export.weights.file import WeightFile
from gemkiln_export.weights.packing import WEIGHTS_AT_ONCE
from gemkiln_export.weights.quantize import Floats, quantize


def tiled(size: int) -> int:
    return size + -size % EXPERT_TILE


def padded(array: Floats) -> Floats:
    padding = [(0, tiled(size) - size) for size in array.shape]
    return np.pad(array, padding) if any(after for _, after in padding) else array


def interleaved(gate: Floats, up: Floats) -> Floats:
    return np.stack([gate, up], axis=1).reshape(-1, gate.shape[1])


def quantized(
    matrix: Floats, bits: int, importance: Floats | None = None, steps: Floats | None = None
) -> tuple[NDArray[Any], NDArray[Any]]:
    """Codes offset by half their range, with an even input in the low nibble; and bf16 scales.
    `steps` are an int4 release's own scales, which may stop short of the matrix's padding.
    """
    outputs, inputs = matrix.shape
    blocks, step = inputs // EXPERT_BLOCK, max(1, WEIGHTS_AT_ONCE // inputs)
    if importance is not None:
        importance = np.tile(importance.reshape(blocks, EXPERT_BLOCK).T, step)
    if steps is not None:
        steps = np.pad(steps, ((0, outputs - len(steps)), (0, blocks - steps.shape[1])))
    codes = np.empty(matrix.shape, np.uint8)
    scales = np.empty((outputs, blocks), ml_dtypes.bfloat16)
    for first in range(0, outputs, step):
        rows = slice(first, first + step)
        columns = np.ascontiguousarray(matrix[rows].reshape(-1, EXPERT_BLOCK).T)
        weights = None if importance is None else importance[:, : columns.shape[1]]
        stated = None if steps is None else steps[rows].reshape(-1)
        signed, found = quantize(columns, bits, weights, stated)
        codes[rows] = (signed + np.float32(1 << bits - 1)).astype(np.uint8).T.reshape(-1, inputs)
        scales[rows] = found.reshape(-1, blocks)
    return codes[:, ::2] | codes[:, 1::2] << 4 if bits == 4 else codes, scales


def dequantized(codes: NDArray[np.uint8], scales: NDArray[Any]) -> Floats:
    """The matrix that `quantized` gave these for."""
    bits = 8 * codes.shape[1] // (EXPERT_BLOCK * scales.shape[1])
    if bits == 4:
        codes = np.stack([codes & 15, codes >> 4], axis=-1).reshape(len(codes), -1)
    steps = scales.astype(np.float32).repeat(EXPERT_BLOCK, axis=1)
    return np.asarray((codes - np.float32(1 << bits - 1)) * steps, np.float32)


@dataclass(frozen=True)
class ExpertStack:
    """One padded matrix of every expert. `matrix` and `steps` take an expert's number."""

    shape: tuple[int, int, int]
    matrix: Callable[[int], Floats]
    steps: Callable[[int], Floats | None] = lambda _: None
    importance: Callable[[], Floats | None] = lambda: None

    def add_to(
        self, file: WeightFile, name: str, bits: int, sources: Sequence[Tensor]
    ) -> list[ir.ExternalTensor]:
        """Its weights at 16 bits, or else its codes and their scales."""
        (count, outputs, inputs), bf16 = self.shape, ml_dtypes.bfloat16
        # Scales are written after all codes, and wait here so that nothing is quantised twice.
        waiting: dict[int, NDArray[Any]] = {}

        def codes(expert: int) -> NDArray[Any]:
            found, waiting[expert] = quantized(
                self.matrix(expert), bits, self.importance(), self.steps(expert)
            )
            return found

        def scales(expert: int) -> NDArray[Any]:
            if expert not in waiting:
                codes(expert)
            return waiting.pop(expert)

        def add(part: str, dtype: Any, size: int, piece: Callable[[int], Any]) -> ir.ExternalTensor:
            shape, pieces = (count, outputs, size), [partial(piece, e) for e in range(count)]
            return file.add(f"{name}.{part}", np.dtype(dtype), shape, pieces, sources)

        if bits == 16:
            return [add("weights", bf16, inputs, lambda expert: self.matrix(expert).astype(bf16))]
        return [
            add("codes", np.uint8, inputs * bits // 8, codes),
            add("scales", bf16, inputs // EXPERT_BLOCK, scales),
        ]
