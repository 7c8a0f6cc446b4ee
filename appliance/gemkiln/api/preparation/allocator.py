"""Keeps glibc's allocator from holding on to the memory that preparing has freed."""

import ctypes

M_ARENA_MAX = -8
# By default there are eight for each core, and each keeps up to 64 MB that its threads have freed.
MOST_ARENAS = 4

_libc = ctypes.CDLL(None)


def limit_arenas() -> None:
    """For the whole process, and before it has started many threads."""
    if hasattr(_libc, "malloc_trim"):  # only glibc has it
        _libc.mallopt(M_ARENA_MAX, MOST_ARENAS)


def return_free_memory() -> None:
    if hasattr(_libc, "malloc_trim"):
        _libc.malloc_trim(ctypes.c_size_t(0))
