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
# Written in whole ones, a file can lie in the page cache in huge pages, which are read faster.
HUGE_PAGE = 2 << 20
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
        stored = [source.stored for source in sources]
        self.regions.append(Region(self.name, offset, length + padding, padded, stored))
        self.size += length + padding
        element = ir.DataType.from_numpy(dtype)
        return ir.ExternalTensor(
            self.name, offset, length, element, shape=ir.Shape(shape), name=name
        )


def fill(folder: Path, regions: Sequence[Region], advance: Callable[[int], None]) -> None:
    """Writes the regions, and tells `advance` the size of each piece."""
    with closing(_computed(piece for region in regions for piece in region.pieces)) as results:
        for run in _adjacent(regions):
            (folder / run[0].file).touch()
            with (folder / run[0].file).open("r+b") as file:
                file.seek(run[0].offset)
                held = bytearray()
                for _ in (piece for region in run for piece in region.pieces):
                    held += (content := _bytes(next(results)))
                    whole = max(0, len(held) - (file.tell() + len(held)) % HUGE_PAGE)
                    del held[: file.write(held[:whole])]
                    advance(len(content))
                file.write(held)


def _adjacent(regions: Sequence[Region]) -> list[list[Region]]:
    runs: list[list[Region]] = []
    end = None
    for region in regions:
        if (region.file, region.offset) != end:
            runs.append([])
        runs[-1].append(region)
        end = region.file, region.offset + region.size
    return runs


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
