"""Asks Linux to read mapped weights into huge pages.

Decoding reads gigabytes a token, and with small pages part of that time goes to finding them.
"""

import ctypes
import mmap
import os
import sys
from contextlib import suppress
from pathlib import Path


def prefer_huge_pages(folder: Path) -> None:
    """For whatever this process has mapped from `folder`. It is advice, so it cannot fail."""
    if sys.platform != "linux":
        return
    advise = ctypes.CDLL(None).madvise
    advise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
    inside = os.fsencode(f" {folder}/")
    with suppress(OSError):
        for line in Path("/proc/self/maps").read_bytes().splitlines():
            if inside in line:
                start, end = (int(edge, 16) for edge in line.split()[0].split(b"-"))
                advise(start, end - start, mmap.MADV_HUGEPAGE)
