"""Graphs on the CPU, where a tensor is a numpy array."""

import math
import mmap
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gemkiln.backends.cpu.huge_pages import prefer_huge_pages
from gemkiln.backends.engine import Engine, Graph
from gemkiln.backends.runtime_graphs import retyped_graph
from gemkiln.backends.sessions import create_session, open_graph
from gemkiln.backends.tensors import DTYPES, Tensor, Tensors
from gemkiln.bundle.contract import Element, Port, Signature
from gemkiln.errors import GemkilnError


class CpuEngine(Engine):
    target = "cpu"
    device = "cpu"

    def __init__(self, threads: int) -> None:
        super().__init__()
        self._create = partial(create_session, threads=threads)

    def open(
        self,
        graph: Path | bytes,
        signature: Signature,
        resident: Tensors | None = None,
        *,
        retyped: bool = False,
    ) -> Graph:
        def create_retyped(path: Path) -> Any:
            return self._create(retyped_graph(path, signature), folder=path.parent)

        if isinstance(graph, Path):
            session = open_graph(graph, signature, create_retyped if retyped else self._create)
            prefer_huge_pages(graph.parent)
        else:
            session = self._create(graph)
        self._graphs.append(Graph(self, session, signature, resident or {}))
        return self._graphs[-1]

    def empty(self, shape: tuple[int, ...], element: Element) -> Tensor:
        return np.empty(shape, DTYPES[element])

    def zeros(self, shape: tuple[int, ...], element: Element) -> Tensor:
        return np.zeros(shape, DTYPES[element])

    def reserve(self, shape: tuple[int, ...], element: Element) -> Tensor:
        """It takes memory only as its pages are used."""
        dtype = DTYPES[element]
        try:
            memory = mmap.mmap(-1, math.prod(shape) * dtype.itemsize, flags=mmap.MAP_PRIVATE)
        except OSError as error:
            raise GemkilnError(
                f"There is no memory for the cache: {error.strerror}. Choose a smaller context."
            ) from error
        return np.frombuffer(memory, dtype).reshape(shape)

    def kept(self, array: NDArray[Any]) -> Tensor:
        if isinstance(array, np.memmap) and array.filename:
            prefer_huge_pages(Path(array.filename).parent)
        return array

    def placed(self, feeds: Tensors, ports: Sequence[Port]) -> Tensors:
        return {port.name: np.ascontiguousarray(feeds[port.name]) for port in ports}

    def finite(self, rows: Tensor) -> NDArray[np.bool_]:
        return np.asarray(np.isfinite(rows).all(axis=1))
