"""A tensor on any backend: a numpy array, or an array that stays on a device."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from typing import Any, Self

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike, NDArray

from gemkiln.bundle.contract import Element

RowIndex = int | slice | NDArray[np.intp]


class DeviceTensor(ABC):
    """An array in a device's memory. It is indexed by rows alone, as numpy would index them."""

    address: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    def __len__(self) -> int:
        return self.shape[0]

    @abstractmethod
    def __getitem__(self, rows: RowIndex) -> Self: ...

    @abstractmethod
    def __setitem__(self, rows: RowIndex, values: "Tensor") -> None: ...

    @abstractmethod
    def __array__(self, dtype: DTypeLike | None = None, copy: object = None) -> NDArray[Any]: ...

    @abstractmethod
    def copy(self) -> Self: ...


# `np.asarray` brings a tensor to the host, and costs nothing if it is there.
Tensor = NDArray[Any] | DeviceTensor
Tensors = Mapping[str, Tensor]
DTYPES: dict[Element, np.dtype[Any]] = {
    element: np.dtype(name)
    for element, name in {
        Element.FLOAT: np.float32,
        Element.INT8: np.int8,
        Element.UINT8: np.uint8,
        Element.INT32: np.int32,
        Element.UINT64: np.uint64,
        Element.BFLOAT16: ml_dtypes.bfloat16,
    }.items()
}
ELEMENTS = {dtype: element for element, dtype in DTYPES.items()}


def host_rows(tensor: Tensor) -> Iterator[NDArray[Any]]:
    """No row leaves the device before it is asked for."""
    return (np.asarray(tensor[row]) for row in range(len(tensor)))
