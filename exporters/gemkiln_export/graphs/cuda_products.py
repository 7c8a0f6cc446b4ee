"""Quantised products on CUDA, through ONNX Runtime's MatMulNBits."""

from functools import partial
from typing import Any

import ml_dtypes
import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from gemkiln.bundle import contract
from gemkiln.bundle.contract import EXPERT_BLOCK, EXPERT_TILE
from gemkiln_export.checkpoint.inventory import Tensor
from gemkiln_export.graphs.builder import Builder
from gemkiln_export.weights.file import WeightFile
from gemkiln_export.weights.stock_packing import quantized


def has_fused_kernel(shape: tuple[int, ...]) -> bool:
    """With other sizes, the fused kernel takes one row and fails on a batch."""
    return not any(size % EXPERT_TILE for size in shape)


def quantised_product(
    b: Builder, x: ir.Value, tensor: Tensor, file: WeightFile, bits: int
) -> ir.Value:
    outputs, inputs = tensor.shape
    blocks, slices = inputs // EXPERT_BLOCK, tensor.slices()
    # Scales are written after all codes, and wait here so that nothing is quantised twice.
    waiting: dict[int, NDArray[Any]] = {}

    def codes(rows: slice) -> NDArray[Any]:
        found, waiting[rows.start] = quantized(tensor.read(rows), bits, steps=tensor.steps(rows))
        return found

    def scales(rows: slice) -> NDArray[Any]:
        if rows.start not in waiting:
            codes(rows)
        return waiting.pop(rows.start)

    parts = (
        (codes, np.dtype(np.uint8), (outputs, blocks, EXPERT_BLOCK * bits // 8)),
        (scales, np.dtype(ml_dtypes.bfloat16), (outputs, blocks)),
    )
    weights = []
    for piece, dtype, shape in parts:
        name, pieces = f"{tensor.name}.{piece.__name__}", [partial(piece, s) for s in slices]
        weights.append(b.initializer(file.add(name, dtype, shape, pieces, [tensor])))
    attributes = contract.product_attributes(outputs, inputs, bits)
    return b.node("MatMulNBits", [x, *weights], 1, contract.STOCK_DOMAIN, attributes)[0]
