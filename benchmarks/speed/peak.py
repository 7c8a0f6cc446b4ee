"""The machine's own int8 peak and memory bandwidth, on some threads."""

import ctypes
import subprocess
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from .turns import Samples

REPEATS, BYTES = 50_000_000, 1 << 29


class Peak:
    def __init__(self, threads: int) -> None:
        self._threads = threads
        with tempfile.TemporaryDirectory() as scratch:
            library, source = Path(scratch, "peak.so"), Path(__file__).with_suffix(".cc")
            options = ["-O2", "-march=native", "-shared", "-fPIC"]
            subprocess.run(["c++", *options, str(source), "-o", str(library)], check=True)
            self._library = ctypes.CDLL(str(library))
        self._library.multiply.argtypes = [ctypes.c_int64]
        self._library.read_through.argtypes = [ctypes.c_void_p, ctypes.c_int64]
        self._library.multiply.restype = self._library.read_through.restype = ctypes.c_double

    def __call__(self) -> Samples:
        data, library = np.ones((self._threads, BYTES // self._threads), np.uint8), self._library
        return {
            "int8": self._rates(lambda _: library.multiply(REPEATS)),
            "memory": self._rates(
                lambda i: library.read_through(data[i].ctypes.data, data[i].size)
            ),
        }

    def _rates(self, work: Callable[[int], float]) -> list[float]:
        """The best of a few tries, since a peak is what the machine does undisturbed."""
        rates = []
        with ThreadPoolExecutor(self._threads) as pool:
            for _ in range(4):
                started = time.perf_counter()
                done = sum(pool.map(work, range(self._threads)))
                rates.append(done / (time.perf_counter() - started))
        return [max(rates)]
