"""Lays a matrix out as the CPU kernels read it; ops/simd/kernels.h defines the layout."""

from enum import Enum
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from gemkiln_export.weights.quantize import Floats, quantize

PANEL = BLOCK = 32
# The quantiser's passes over this many weights stay within a core's cache.
WEIGHTS_AT_ONCE = 100_000


class Format(Enum):
    """The element type, and the elements that one block of one panel takes."""

    FLOAT = (np.dtype(np.float32), PANEL * BLOCK)
    BF16 = (np.dtype(ml_dtypes.bfloat16), PANEL * BLOCK)
    INT8 = (np.dtype(np.uint8), PANEL * BLOCK + 2 * PANEL)
    INT4 = (np.dtype(np.uint8), PANEL * BLOCK // 2 + 2 * PANEL)

    def __init__(self, dtype: np.dtype[Any], block_size: int) -> None:
        self.dtype = dtype
        self.block_size = block_size

    def packed_shape(self, outputs: int, inputs: int) -> tuple[int, int, int]:
        return -(-outputs // PANEL), -(-inputs // BLOCK), self.block_size


def pack(
    matrix: Floats, form: Format, importance: Floats | None = None, steps: Floats | None = None
) -> NDArray[Any]:
    """`matrix` is [outputs, inputs]; `importance` weighs each input's error in int4; and `steps`
    are an int4 release's own scales, as [outputs, blocks].
    """
    panels, blocks, _ = shape = form.packed_shape(*matrix.shape)
    padding = (0, panels * PANEL - len(matrix)), (0, blocks * BLOCK - matrix.shape[1])
    if matrix.shape != (panels * PANEL, blocks * BLOCK):
        matrix = np.pad(matrix, padding)
    tiles = matrix.reshape(panels, PANEL, blocks, BLOCK)
    if form in (Format.FLOAT, Format.BF16):
        return tiles.transpose(0, 2, 3, 1).astype(form.dtype, order="C").reshape(shape)
    step = max(1, WEIGHTS_AT_ONCE // (PANEL * blocks * BLOCK))
    if importance is not None:
        by_block = np.pad(importance, padding[1]).reshape(blocks, BLOCK).T
        importance = np.tile(by_block.repeat(PANEL, axis=1), step)
    if steps is not None:
        steps = np.pad(steps, (padding[0], (0, 0))).reshape(panels, PANEL, blocks).swapaxes(1, 2)
    packed = np.empty(shape, np.uint8)
    for first in range(0, panels, step):
        columns = np.ascontiguousarray(tiles[first : first + step].transpose(3, 0, 2, 1))
        records = packed[first : first + step].reshape(-1, form.block_size)
        stated = None if steps is None else steps[first : first + step].reshape(-1)
        _quantize_into(records, columns.reshape(BLOCK, -1), form, importance, stated)
    return packed


def pack_gated(
    gate: Floats,
    up: Floats,
    form: Format,
    importance: Floats | None = None,
    steps: Floats | None = None,
) -> NDArray[Any]:
    """Panels alternate between gate and up, so that one task has both halves of a GeGLU.
    `steps` has the gate's rows above the up's.
    """
    above, below = (None, None) if steps is None else np.split(steps, 2)
    halves = np.stack([pack(gate, form, importance, above), pack(up, form, importance, below)], 1)
    return halves.reshape(-1, *halves.shape[2:])


def _quantize_into(
    records: NDArray[np.uint8],
    columns: Floats,
    form: Format,
    importance: Floats | None,
    steps: Floats | None,
) -> None:
    bits, zero = (8, 128) if form is Format.INT8 else (4, 8)
    weights = None if importance is None else importance[:, : columns.shape[1]]
    codes, scales = quantize(columns, bits, weights, steps)
    # Four consecutive inputs make one little-endian word: [group, record, column].
    quads = (codes + np.float32(zero)).astype(np.int32).reshape(BLOCK // 4, 4, -1, PANEL)
    words = quads[:, 0] | quads[:, 1] << 8 | quads[:, 2] << 16 | quads[:, 3] << 24
    if form is Format.INT4:
        words = words[..., : PANEL // 2] | words[..., PANEL // 2 :] << 4
    records[:, : -2 * PANEL] = words.transpose(1, 0, 2).reshape(len(records), -1).view(np.uint8)
    records[:, -2 * PANEL :] = (
        scales.astype(ml_dtypes.bfloat16).view(np.uint8).reshape(-1, 2 * PANEL)
    )
