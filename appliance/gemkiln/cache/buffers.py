"""The memory of the target's keys and values, which graphs read and write in place."""

from collections.abc import Mapping
from typing import Any

from gemkiln.backends.engine import Engine
from gemkiln.bundle import contract
from gemkiln.bundle.model import TextModel


class CacheBuffers:
    def __init__(
        self,
        text: TextModel,
        pages: Mapping[str, int],
        element: contract.Element,
        engine: Engine,
    ) -> None:
        self.element = element
        self.buffers: dict[str, Any] = {}
        self._kinds: dict[str, str] = {}
        for index, layer in enumerate(text.layers):
            for port in contract.cache_ports(index, layer, self.element):
                shape = (pages[layer.kind], *map(int, port.shape[1:]))
                self.buffers[port.name] = engine.reserve(shape, self.element)
                self._kinds[port.name] = layer.kind
        for port in contract.recurrent_ports(text.delta_net):
            shape = (pages[contract.RECURRENT], *map(int, port.shape[1:]))
            self.buffers[port.name] = engine.reserve(shape, port.element)
            self._kinds[port.name] = contract.RECURRENT

    def copy_page(self, kind: str, source: int, target: int) -> None:
        for name, buffer in self.buffers.items():
            if self._kinds[name] == kind:
                buffer[target] = buffer[source]
