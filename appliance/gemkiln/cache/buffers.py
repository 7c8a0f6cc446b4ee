"""The memory of the target's keys and values, which graphs read and write in place."""

from typing import Any

from gemkiln.backends.engine import Engine
from gemkiln.bundle import contract
from gemkiln.bundle.model import LayerKind
from gemkiln.scheduler.memory.plan import MemoryPlan


class Cache:
    def __init__(self, plan: MemoryPlan, engine: Engine) -> None:
        self.element = plan.cache_element
        self.buffers: dict[str, Any] = {}
        self._kinds: dict[str, LayerKind] = {}
        pages = plan.pages
        for index, layer in enumerate(plan.model.text.layers):
            for port in contract.cache_ports(index, layer, self.element):
                shape = (pages[layer.kind], *map(int, port.shape[1:]))
                self.buffers[port.name] = engine.reserve(shape, self.element)
                self._kinds[port.name] = layer.kind

    def copy_page(self, kind: LayerKind, source: int, target: int) -> None:
        for name, buffer in self.buffers.items():
            if self._kinds[name] == kind:
                buffer[target] = buffer[source]
