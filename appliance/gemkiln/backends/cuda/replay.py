"""CUDA graphs: a run is captured once for its shapes, and then replayed as one launch."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from gemkiln.backends.cuda.arrays import ArrayGroup, DeviceArray, DeviceMemory
from gemkiln.backends.engine import Engine, Graph
from gemkiln.backends.sessions import Session, run_options
from gemkiln.backends.tensors import DTYPES, DeviceTensor, Tensor, Tensors
from gemkiln.bundle.contract import NO_PAGE, Element, Port, Signature

PLAIN_RUN = -1
# Later shapes run the plain way, and so do more rows, whose kernels outlast their launches.
MOST_CAPTURES, MOST_REPLAYED_ROWS = 64, 512

Shapes = tuple[tuple[int, ...], ...]


def configure_run(options: Any, capture: int = PLAIN_RUN) -> None:
    options.add_run_config_entry("gpu_graph_id", str(capture))
    # All work is on one stream, so the host need wait only when it reads a result.
    options.add_run_config_entry("disable_synchronize_execution_providers", "1")


def converted(tensor: Tensor, port: Port) -> Tensor:
    """Only activations are converted, so that ONNX Runtime still checks all other types."""
    if isinstance(tensor, DeviceTensor) or port.element != Element.BFLOAT16:
        return tensor
    return tensor.astype(DTYPES[port.element], copy=False)


@dataclass(frozen=True)
class Capture:
    options: Any
    row_data: ArrayGroup


class ReplayedGraph(Graph):
    """A replay uses the addresses of its capture, so tensors pass through buffers that stay."""

    def __init__(
        self,
        engine: Engine,
        session: Session,
        signature: Signature,
        resident: Tensors,
        memory: DeviceMemory,
    ) -> None:
        super().__init__(engine, session, signature, resident)
        self._memory = memory
        self._captures: dict[Shapes, Capture] = {}
        self._buffers: dict[tuple[Port, tuple[int, ...]], DeviceArray] = {}

    def run(self, feeds: Tensors, *, recurring: bool = False, **sizes: int) -> list[Tensor]:
        given = {port.name: _widened(feeds[port.name], port) for port in self._inputs}
        shapes = tuple(tensor.shape for tensor in given.values())
        has_room = shapes in self._captures or len(self._captures) < MOST_CAPTURES
        if not (recurring and has_room and shapes[0][0] <= MOST_REPLAYED_ROWS):
            return super().run(feeds, recurring=False, **sizes)
        activations = [port for port in self._inputs if port.element == Element.BFLOAT16]
        inputs = {port.name: self._buffer(port, given[port.name].shape) for port in activations}
        if shapes not in self._captures:
            # These options are never told to terminate, which would leave a capture unfinished.
            configure_run(options := run_options(), len(self._captures) + 1)
            others = {name: tensor for name, tensor in given.items() if name not in inputs}
            self._captures[shapes] = Capture(
                options, ArrayGroup(self._memory, others, lasting=True)
            )
        capture = self._captures[shapes]
        capture.row_data.fill(given)
        for name, buffer in inputs.items():
            buffer[:] = given[name]
        inputs |= capture.row_data.arrays
        results: dict[str, Any] = self._fresh_outputs(inputs, sizes)
        outputs = {p.name: self._buffer(p, results[p.name].shape) for p in self._outputs}
        self._execute(inputs, outputs, capture.options)
        for name, buffer in outputs.items():
            results[name][:] = buffer
        return list(results.values())

    def _buffer(self, port: Port, shape: tuple[int, ...]) -> DeviceArray:
        if (port, shape) not in self._buffers:
            self._buffers[port, shape] = self._memory.zeros(
                shape, DTYPES[port.element], lasting=True
            )
        return self._buffers[port, shape]


def _widened(tensor: Tensor, port: Port) -> Tensor:
    """A page table gets a power of two of slots, so that its shape lasts while a sequence grows."""
    if port.shape[-1] != "slots":
        return tensor
    slots = tensor.shape[1]
    spare = (1 << (slots - 1).bit_length()) - slots
    return np.pad(tensor, [(0, 0), (0, spare)], constant_values=NO_PAGE)
