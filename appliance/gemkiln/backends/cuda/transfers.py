"""Copies between the host and the GPU, through pinned memory so that an upload need not wait."""

import ctypes
from collections.abc import Iterator, Sequence
from typing import Any

from numpy.typing import NDArray

from gemkiln.backends.cuda import gpu

# From cudaMemcpyKind.
TO_DEVICE, TO_HOST, ON_DEVICE = 1, 2, 3
PINNED_BYTES = 16 << 20


class Transfers:
    """Pinned memory is handed out in order, and used again only after a wait for the stream.

    A larger copy goes in pieces. One that came straight from a mapped file, such as the embedding
    table's, is reported to crawl or hang on a DGX Spark.
    """

    def __init__(self, stream: int) -> None:
        address = ctypes.c_void_p()
        gpu.call("cudaMallocHost", ctypes.byref(address), PINNED_BYTES)
        self._stream, self._pinned, self._used = stream, address.value or 0, 0
        # Downloads that are on their way: where each is due, where it lands, and its size.
        self._arriving: list[tuple[int, int, int]] = []

    def upload(self, target: int, array: NDArray[Any]) -> None:
        """`array` is contiguous, and may be freed on return."""
        for offset, pinned, size in self._pieces(array.nbytes):
            ctypes.memmove(pinned, array.ctypes.data + offset, size)
            gpu.call("cudaMemcpyAsync", target + offset, pinned, size, TO_DEVICE, self._stream)

    def download(self, pairs: Sequence[tuple[NDArray[Any], int]]) -> None:
        """Fills each array from an address on the device, with one wait for all that fit."""
        try:
            for array, source in pairs:
                for offset, pinned, size in self._pieces(array.nbytes):
                    gpu.call(
                        "cudaMemcpyAsync", pinned, source + offset, size, TO_HOST, self._stream
                    )
                    self._arriving.append((array.ctypes.data + offset, pinned, size))
            self._wait()
        finally:
            self._arriving.clear()  # after a fault, the arrays may be gone by the next wait

    def close(self) -> None:
        self._wait()
        gpu.call("cudaFreeHost", self._pinned)

    def _pieces(self, total: int) -> Iterator[tuple[int, int, int]]:
        for offset in range(0, total, PINNED_BYTES):
            size = min(PINNED_BYTES, total - offset)
            if self._used + size > PINNED_BYTES:
                self._wait()
            self._used += size
            yield offset, self._pinned + self._used - size, size

    def _wait(self) -> None:
        gpu.call("cudaStreamSynchronize", self._stream)
        while self._arriving:
            ctypes.memmove(*self._arriving.pop())
        self._used = 0
