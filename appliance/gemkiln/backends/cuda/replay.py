"""CUDA graphs: a run is captured once for its shapes, and then replayed as one launch."""

from functools import cached_property
from typing import Any

import numpy as np

from gemkiln.backends.engine import Graph
from gemkiln.backends.sessions import run_options
from gemkiln.backends.tensors import Tensor, Tensors
from gemkiln.bundle.contract import NO_PAGE, Port

GRAPH_ID = "gpu_graph_id"
# Later shapes run the plain way.
MOST_CAPTURES = 64

Shapes = tuple[tuple[int, ...], ...]


def uncaptured(options: Any) -> None:
    options.add_run_config_entry(GRAPH_ID, "-1")


class ReplayedGraph(Graph):
    """A replay uses the addresses of its capture, so tensors pass through buffers that stay."""

    def run(self, feeds: Tensors, *, recurring: bool = False, **sizes: int) -> list[Tensor]:
        given = {port.name: _widened(feeds[port.name], port) for port in self._inputs}
        shapes = tuple(tensor.shape for tensor in given.values())
        if not recurring or (shapes not in self._captures and len(self._captures) == MOST_CAPTURES):
            return super().run(feeds, recurring=False, **sizes)
        if shapes not in self._captures:
            # These options are never told to terminate, which would leave a capture unfinished.
            self._captures[shapes] = options = run_options()
            options.add_run_config_entry(GRAPH_ID, str(len(self._captures)))
        inputs = {port.name: self._buffer(port, given[port.name].shape) for port in self._inputs}
        for name, buffer in inputs.items():
            buffer[:] = given[name]
        results: dict[str, Any] = self._fresh_outputs(inputs, sizes)
        outputs = {p.name: self._buffer(p, results[p.name].shape) for p in self._outputs}
        self._execute(inputs, outputs, self._captures[shapes])
        for name, buffer in outputs.items():
            results[name][:] = buffer
        return list(results.values())

    @cached_property
    def _captures(self) -> dict[Shapes, Any]:
        return {}

    @cached_property
    def _buffers(self) -> dict[tuple[Port, tuple[int, ...]], Tensor]:
        return {}

    def _buffer(self, port: Port, shape: tuple[int, ...]) -> Any:
        if (port, shape) not in self._buffers:
            self._buffers[port, shape] = self._engine.reserve(shape, port.element)
        return self._buffers[port, shape]


def _widened(tensor: Tensor, port: Port) -> Tensor:
    """A page table gets a power of two of slots, so that its shape lasts while a sequence grows."""
    if port.shape[-1] != "slots":
        return tensor
    slots = tensor.shape[1]
    spare = (1 << (slots - 1).bit_length()) - slots
    return np.pad(tensor, [(0, 0), (0, spare)], constant_values=NO_PAGE)
