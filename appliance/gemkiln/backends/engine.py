"""What the runner needs of a device: graphs that run there, and tensors that stay there."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from gemkiln.backends.sessions import Session, run_options
from gemkiln.backends.tensors import ELEMENTS, DeviceTensor, Tensor, Tensors
from gemkiln.bundle import contract
from gemkiln.bundle.contract import Element, Port, Signature
from gemkiln.bundle.manifest import Target


class Graph:
    """`resident` inputs are bound once, and one that has an updated output is changed in place."""

    def __init__(
        self, engine: "Engine", session: Session, signature: Signature, resident: Tensors
    ) -> None:
        self._engine, self._session, self._binding = engine, session, session.io_binding()
        self._resident = {p.name: resident[p.name] for p in signature.inputs if p.name in resident}
        updated = {contract.updated(name): tensor for name, tensor in self._resident.items()}
        self._inputs = [port for port in signature.inputs if port.name not in resident]
        self._outputs = [port for port in signature.outputs if port.name not in updated]
        self._bind(
            self._resident,
            {p.name: updated[p.name] for p in signature.outputs if p.name in updated},
        )

    def run(self, feeds: Tensors, *, recurring: bool = False, **sizes: int) -> list[Tensor]:
        """Returns the other outputs, in order. `sizes` names the dimensions that no input has, and
        `recurring` says that these shapes will come again.
        """
        inputs = self._engine.placed(feeds, self._inputs)
        outputs = self._fresh_outputs(inputs, sizes)
        self._execute(inputs, outputs, self._engine.run_options)
        return list(outputs.values())

    def warm_up(self, sizes: Mapping[str, int]) -> None:
        """With zeros, a row sees nothing and writes nothing."""
        feeds = {p.name: self._engine.zeros(_shape(p, sizes), p.element) for p in self._inputs}
        self.run(feeds, recurring=False, **sizes)

    def close(self) -> None:
        del self._binding, self._session, self._resident

    def _fresh_outputs(self, inputs: Tensors, sizes: Mapping[str, int]) -> dict[str, Tensor]:
        known = dict(sizes)
        for port in self._inputs:
            named = zip(port.shape, inputs[port.name].shape, strict=True)
            known |= {name: size for name, size in named if isinstance(name, str)}
        return {p.name: self._engine.empty(_shape(p, known), p.element) for p in self._outputs}

    def _execute(self, inputs: Tensors, outputs: Tensors, options: Any) -> None:
        self._bind(inputs, outputs)
        self._session.run_with_iobinding(self._binding, options)

    def _bind(self, inputs: Tensors, outputs: Tensors) -> None:
        for bind, tensors in (
            (self._binding.bind_input, inputs),
            (self._binding.bind_output, outputs),
        ):
            for name, tensor in tensors.items():
                address = tensor.address if isinstance(tensor, DeviceTensor) else tensor.ctypes.data
                element = int(ELEMENTS[tensor.dtype])
                bind(name, self._engine.device, 0, element, tensor.shape, address)


class Engine(ABC):
    target: Target
    # ONNX Runtime's name for where its tensors are.
    device: str

    def __init__(self) -> None:
        self.run_options = run_options()
        self._graphs: list[Graph] = []

    @abstractmethod
    def open(
        self,
        graph: Path | bytes,
        signature: Signature,
        resident: Tensors | None = None,
        *,
        retyped: bool = False,
    ) -> Graph:
        """A `retyped` graph has its ports declared anew from the signature: see `retyped_graph`."""

    @abstractmethod
    def empty(self, shape: tuple[int, ...], element: Element) -> Tensor: ...

    @abstractmethod
    def zeros(self, shape: tuple[int, ...], element: Element) -> Tensor: ...

    @abstractmethod
    def reserve(self, shape: tuple[int, ...], element: Element) -> Tensor:
        """Zeros that last as long as the engine."""

    @abstractmethod
    def kept(self, array: NDArray[Any]) -> Tensor:
        """On the device, for as long as the engine lasts."""

    @abstractmethod
    def placed(self, feeds: Tensors, ports: Sequence[Port]) -> Tensors:
        """These ports' feeds on the device, ready to be bound."""

    def fetched(self, tensors: Sequence[Tensor]) -> list[NDArray[Any]]:
        """On the host, after one wait for the device."""
        return [np.asarray(tensor) for tensor in tensors]

    @abstractmethod
    def finite(self, rows: Tensor) -> NDArray[np.bool_]:
        """For each row of activations, whether it holds only numbers."""

    def joined(self, parts: Sequence[Tensor]) -> Tensor:
        if len(parts) == 1:
            return parts[0]
        shape = (sum(map(len, parts)), *parts[0].shape[1:])
        whole: Any = self.empty(shape, ELEMENTS[parts[0].dtype])
        first = 0
        for part in parts:
            whole[first : first + len(part)] = part
            first += len(part)
        return cast(Tensor, whole)

    def warm_up(self) -> None:  # noqa: B027
        """Once all graphs are open, does what would otherwise slow the first request."""

    def close(self) -> None:
        """Frees the graphs now, whoever still refers to them."""
        while self._graphs:
            self._graphs.pop().close()


def _shape(port: Port, sizes: Mapping[str, int]) -> tuple[int, ...]:
    return tuple(size if isinstance(size, int) else sizes[size] for size in port.shape)
