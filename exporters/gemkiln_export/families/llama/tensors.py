"""Views of a checkpoint's tensors, in the form that gemkiln's operators take."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from gemkiln_export.checkpoint.inventory import Tensor
from gemkiln_export.checkpoint.tensors import ALL_ROWS
from gemkiln_export.weights.quantize import Floats


@dataclass(frozen=True, eq=False)
class Rearranged(Tensor):
    """Its row i is `(original[order[i]] + offset) * factor`."""

    original: Tensor
    order: NDArray[np.intp]
    offset: float = 0
    factor: float = 1

    @property
    def stored(self) -> Tensor:
        return self.original

    def read(self, rows: slice = ALL_ROWS) -> Floats:
        span, within = self._span(rows)
        values: Floats = self.original.read(span)[within]
        return (values + np.float32(self.offset)) * np.float32(self.factor)

    def steps(self, rows: slice = ALL_ROWS) -> Floats | None:
        span, within = self._span(rows)
        return None if (steps := self.original.steps(span)) is None else steps[within]

    def _span(self, rows: slice) -> tuple[slice, NDArray[np.intp]]:
        wanted = self.order[rows]
        return slice(int(wanted.min()), int(wanted.max()) + 1), wanted - wanted.min()


def reordered(matrix: Tensor, order: NDArray[np.intp], suffix: str = "") -> Tensor:
    shape = (order.size, *matrix.shape[1:])
    name = matrix.name + suffix
    return Rearranged(matrix.source, name, shape, matrix.is_bf16, matrix, order.reshape(-1))


def plus_one(weight: Tensor, order: NDArray[np.intp] | None = None, factor: float = 1) -> Tensor:
    """Qwen3.5 stores a norm's weight less one."""
    order = np.arange(weight.shape[0]) if order is None else order
    return Rearranged(weight.source, weight.name, weight.shape, False, weight, order, 1, factor)
