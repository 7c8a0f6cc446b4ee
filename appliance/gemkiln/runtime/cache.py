"""The memory of the target's keys and values, which graphs read and write in place."""

import math
import mmap
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gemkiln.bundle import contract
from gemkiln.bundle.contract import ELEMENT_BYTES, Element, Port
from gemkiln.bundle.model import LayerKind
from gemkiln.errors import GemkilnError
from gemkiln.runtime.memory import MemoryPlan

# A buffer as ONNX Runtime binds it: device, its number, type, shape and address.
Binding = tuple[str, int, int, tuple[int, ...], int]


def in_place(array: NDArray[Any], element: Element) -> Binding:
    return "cpu", 0, int(element), array.shape, array.ctypes.data


class Cache:
    def __init__(self, plan: MemoryPlan) -> None:
        self.element = plan.cache_element
        self.ports: dict[Port, LayerKind] = {
            port: layer.kind
            for index, layer in enumerate(plan.model.text.layers)
            for port in contract.cache_ports(index, layer, self.element)
        }
        pages = plan.pages
        self._buffers = {port: _reserve(port, pages[kind]) for port, kind in self.ports.items()}

    def binding(self, port: Port) -> Binding:
        return in_place(self._buffers[port], self.element)

    def copy_page(self, kind: LayerKind, source: int, target: int) -> None:
        for port, buffer in self._buffers.items():
            if self.ports[port] == kind:
                buffer[target] = buffer[source]


def _reserve(port: Port, pages: int) -> NDArray[Any]:
    """It takes memory only as its pages are used."""
    shape = (pages, *map(int, port.shape[1:]))
    dtype = np.dtype(f"u{ELEMENT_BYTES[port.element]}")
    try:
        memory = mmap.mmap(-1, math.prod(shape) * dtype.itemsize, flags=mmap.MAP_PRIVATE)
    except OSError as error:
        raise GemkilnError(
            f"There is no memory for the cache: {error.strerror}. Choose a smaller context."
        ) from error
    return np.frombuffer(memory, dtype).reshape(shape)
