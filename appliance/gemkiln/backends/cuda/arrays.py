"""Arrays in the GPU's memory, with as much of numpy's indexing as the runtime uses."""

import ctypes
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from gemkiln.backends.cuda import gpu
from gemkiln.backends.cuda.transfers import ON_DEVICE, Transfers
from gemkiln.backends.tensors import DeviceTensor, RowIndex, Tensor
from gemkiln.errors import ClosedError

# A stream that does not wait for the default one.
NON_BLOCKING = 1
LEAST_BLOCK = 256


class DeviceMemory:
    """All copies and all sessions use its one stream, so each sees the work of the last.

    Allocating waits for the device, so a block that falls out of use is kept for the next array.
    """

    def __init__(self) -> None:
        stream = ctypes.c_void_p()
        gpu.call("cudaStreamCreateWithFlags", ctypes.byref(stream), NON_BLOCKING)
        self._stream, self._closed = stream.value or 0, False
        self._transfers = Transfers(self.stream)
        self._blocks: list[int] = []
        self._spare: defaultdict[int, list[int]] = defaultdict(list)

    @property
    def stream(self) -> int:
        self._check_open()
        return self._stream

    def empty(
        self, shape: tuple[int, ...], dtype: DTypeLike, *, lasting: bool = False
    ) -> "DeviceArray":
        """Sizes are rounded up to a power of two, except a `lasting` one's."""
        size = max(LEAST_BLOCK, math.prod(shape) * np.dtype(dtype).itemsize)
        spare = self._spare[size := size if lasting else 1 << (size - 1).bit_length()]
        lease = _Lease(spare.pop() if spare else self._allocate(size), spare)
        return DeviceArray(self, lease, lease.address, shape, np.dtype(dtype))

    def zeros(
        self, shape: tuple[int, ...], dtype: DTypeLike, *, lasting: bool = False
    ) -> "DeviceArray":
        array = self.empty(shape, dtype, lasting=lasting)
        gpu.call("cudaMemsetAsync", array.address, 0, array.nbytes, self.stream)
        return array

    def write(self, target: "DeviceArray", values: Tensor) -> None:
        stream = self.stream
        if not isinstance(values, DeviceTensor):
            self._transfers.upload(target.address, values)
        elif target.nbytes:
            gpu.call(
                "cudaMemcpyAsync", target.address, values.address, target.nbytes, ON_DEVICE, stream
            )

    def read(self, sources: Sequence[DeviceTensor]) -> list[NDArray[Any]]:
        self._check_open()
        pairs = [(np.empty(source.shape, source.dtype), source.address) for source in sources]
        self._transfers.download(pairs)
        return [array for array, _ in pairs]

    def close(self) -> None:
        stream, self._closed = self.stream, True
        self._transfers.close()
        while self._blocks:
            gpu.call("cudaFree", self._blocks.pop())
        gpu.call("cudaStreamDestroy", stream)

    def _check_open(self) -> None:
        if self._closed:
            raise ClosedError("This Appliance is closed. Open a new one.")

    def _allocate(self, size: int) -> int:
        address = ctypes.c_void_p()
        gpu.call("cudaMalloc", ctypes.byref(address), size)
        self._blocks.append(address.value or 0)
        return self._blocks[-1]


class _Lease:
    """Shared by an array and its views."""

    def __init__(self, address: int, spare: list[int]) -> None:
        self.address, self._spare = address, spare

    def __del__(self) -> None:
        self._spare.append(self.address)


class DeviceArray(DeviceTensor):
    def __init__(
        self,
        memory: DeviceMemory,
        lease: _Lease,
        address: int,
        shape: tuple[int, ...],
        dtype: np.dtype[Any],
    ) -> None:
        self._memory, self._lease = memory, lease
        self.address, self.shape, self.dtype = address, shape, dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def __getitem__(self, rows: RowIndex) -> "DeviceArray":
        """A view, or for an array of rows a copy."""
        if isinstance(rows, np.ndarray):
            picked = self._memory.empty((len(rows), *self.shape[1:]), self.dtype)
            for listed, own in _runs(rows):
                picked[listed] = self[own]
            return picked
        chosen, row_shape = range(len(self))[rows], self.shape[1:]
        if isinstance(chosen, range) and chosen.step != 1:
            raise IndexError("A view's rows must be adjacent.")
        first, count = (chosen, ()) if isinstance(chosen, int) else (chosen.start, (len(chosen),))
        address = self.address + first * math.prod(row_shape) * self.dtype.itemsize
        return DeviceArray(self._memory, self._lease, address, (*count, *row_shape), self.dtype)

    def __setitem__(self, rows: RowIndex, values: Tensor) -> None:
        if isinstance(rows, np.ndarray):
            for listed, own in _runs(rows):
                self[own] = values[listed]
            return
        target = self[rows]
        if not isinstance(values, DeviceTensor):
            values = np.ascontiguousarray(values, self.dtype)
        if (values.shape, values.dtype) != (target.shape, target.dtype):
            raise ValueError(f"{values.dtype}{values.shape} is not {self.dtype}{target.shape}.")
        self._memory.write(target, values)

    def __array__(self, dtype: DTypeLike | None = None, copy: object = None) -> NDArray[Any]:
        [array] = self._memory.read([self])
        return array.astype(dtype or self.dtype, copy=False)

    def viewed_as(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> "DeviceArray":
        return DeviceArray(self._memory, self._lease, self.address, shape, dtype)

    def copy(self) -> "DeviceArray":
        twin = self._memory.empty(self.shape, self.dtype)
        twin[:] = self
        return twin


class ArrayGroup:
    """Arrays shaped and typed like some tensors, side by side so that one upload fills all."""

    def __init__(
        self, memory: DeviceMemory, likes: Mapping[str, Tensor], *, lasting: bool = False
    ) -> None:
        self._places, end = {}, 0
        for name, like in likes.items():
            size = math.prod(like.shape) * like.dtype.itemsize
            self._places[name] = slice(end, end + size)
            end += size + -size % LEAST_BLOCK
        self._block = memory.empty((end,), np.uint8, lasting=lasting)
        self.arrays = {
            name: self._block[self._places[name]].viewed_as(like.shape, like.dtype)
            for name, like in likes.items()
        }

    def fill(self, tensors: Mapping[str, Tensor]) -> None:
        staged = np.zeros(self._block.shape, np.uint8)
        for name, place in self._places.items():
            if not isinstance(tensor := tensors[name], DeviceTensor):
                staged[place] = np.ascontiguousarray(tensor).reshape(-1).view(np.uint8)
        self._block[:] = staged
        for name, array in self.arrays.items():
            if isinstance(tensors[name], DeviceTensor):
                array[:] = tensors[name]


def _runs(rows: NDArray[np.intp]) -> Iterator[tuple[slice, slice]]:
    """Each run of consecutive rows: where it is in the list, and the rows themselves."""
    starts = np.flatnonzero(np.diff(rows, prepend=-2) != 1).tolist()
    for start, end in zip(starts, [*starts[1:], len(rows)], strict=False):
        yield slice(start, end), slice(int(rows[start]), int(rows[start]) + end - start)
