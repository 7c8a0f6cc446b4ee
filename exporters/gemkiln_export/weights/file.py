"""Files of weights that are laid out first, and later filled region by region in any order."""

import math
import os
from collections import deque
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from gemkiln_export.checkpoint.inventory import Tensor

Piece = Callable[[], NDArray[Any]]

# On a page edge, a tensor can be memory-mapped where it lies.
ALIGNMENT = 4096
# Each worker holds about 100 MB, and more of them only wait for Python's lock.
MAX_WORKERS = 8


@dataclass(frozen=True)
class Region:
    """Its bytes are those of its pieces, in order. They read nothing but `sources`."""

    file: str
    offset: int
    size: int
    pieces: Sequence[Piece]
    sources: Sequence[Tensor]


class WeightFile:
    def __init__(self, name: str) -> None:
        self.name = name
        self.size = 0
        self.regions: list[Region] = []

    def add(
        self,
        name: str,
        dtype: np.dtype[Any],
        shape: Sequence[int],
        pieces: Sequence[Piece],
        sources: Sequence[Tensor],
    ) -> ir.ExternalTensor:
        offset, length = self.size, math.prod(shape) * dtype.itemsize
        padding = -length % ALIGNMENT
        padded = [*pieces, lambda: np.zeros(padding, np.uint8)]
        self.regions.append(Region(self.name, offset, length + padding, padded, sources))
        self.size += length + padding
        element = ir.DataType.from_numpy(dtype)
        return ir.ExternalTensor(
            self.name, offset, length, element, shape=ir.Shape(shape), name=name
        )


def fill(folder: Path, regions: Sequence[Region], advance: Callable[[int], None]) -> None:
    """Writes the regions, and tells `advance` the size of each piece."""
    with closing(_computed(piece for region in regions for piece in region.pieces)) as results:
        for region in regions:
            (folder / region.file).touch()
            with (folder / region.file).open("r+b") as file:
                file.seek(region.offset)
                for _ in region.pieces:
                    advance(file.write(_bytes(next(results))))


def _computed(pieces: Iterable[Piece]) -> Generator[NDArray[Any]]:
    """Works a few pieces ahead of the one that is being written."""
    workers = min(os.cpu_count() or 1, MAX_WORKERS)
    ahead: deque[Future[NDArray[Any]]] = deque()
    with ThreadPoolExecutor(workers) as pool:
        for piece in pieces:
            ahead.append(pool.submit(piece))
            if len(ahead) > 2 * workers:
                yield ahead.popleft().result()
        yield from (future.result() for future in ahead)


def _bytes(array: NDArray[Any]) -> memoryview:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
