"""A file of weights that is laid out first, and later filled one piece at a time."""

import math
import os
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

Piece = Callable[[], NDArray[Any]]

# On a page edge, a tensor can be memory-mapped where it lies.
ALIGNMENT = 4096
# Each worker holds about 100 MB, and more of them only wait for Python's lock.
MAX_WORKERS = 8


class WeightFile:
    def __init__(self, name: str) -> None:
        self.name = name
        self.size = 0
        self._pieces: list[Piece] = []

    def add(
        self, name: str, dtype: np.dtype[Any], shape: Sequence[int], pieces: Sequence[Piece]
    ) -> ir.ExternalTensor:
        """The tensor's bytes are those of its pieces, in order."""
        offset, length = self.size, math.prod(shape) * dtype.itemsize
        padding = -length % ALIGNMENT
        self._pieces += [*pieces, lambda: np.zeros(padding, np.uint8)]
        self.size += length + padding
        element = ir.DataType.from_numpy(dtype)
        return ir.ExternalTensor(
            self.name, offset, length, element, shape=ir.Shape(shape), name=name
        )

    def content(self) -> Iterator[memoryview]:
        """Computes a few pieces ahead of the one that is being written."""
        workers = min(os.cpu_count() or 1, MAX_WORKERS)
        ahead: deque[Future[NDArray[Any]]] = deque()
        with ThreadPoolExecutor(workers) as pool:
            for piece in self._pieces:
                ahead.append(pool.submit(piece))
                if len(ahead) > 2 * workers:
                    yield _bytes(ahead.popleft().result())
            yield from (_bytes(future.result()) for future in ahead)


def _bytes(array: NDArray[Any]) -> memoryview:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
