"""Our operator library: where it is, and which CPU kernels and shortcuts it will use."""

import ctypes
import os
from functools import cache
from importlib import resources
from itertools import count, takewhile
from pathlib import Path

from gemkiln.errors import GemkilnError

LIBRARY = "libgemkiln_ops.so"


@cache
def library_path() -> str:
    library = resources.files("gemkiln.backends") / LIBRARY
    if not library.is_file():
        raise GemkilnError(f"{LIBRARY} was not built. Install gemkiln again with pip.")
    return str(library)


def operator_library() -> Path:
    """What ONNX Runtime's `SessionOptions.register_custom_ops_library` needs to run a bundle."""
    return Path(library_path())


@cache
def instruction_sets() -> tuple[str, ...]:
    """The kernels that this processor can run, fastest first."""
    return listed_by_library("gemkiln_instruction_set")


def listed_by_library(function: str) -> tuple[str, ...]:
    name_at = getattr(ctypes.CDLL(library_path()), function)
    name_at.argtypes, name_at.restype = [ctypes.c_size_t], ctypes.c_char_p
    return tuple(name.decode() for name in takewhile(bool, map(name_at, count())))


def instruction_set() -> str:
    wanted = os.environ.get("GEMKILN_ISA") or instruction_sets()[0]
    if wanted not in instruction_sets():
        raise GemkilnError(
            f"This processor cannot run GEMKILN_ISA={wanted}. "
            f"Unset it, or choose one of {', '.join(instruction_sets())}."
        )
    return wanted


def shortcuts() -> str:
    """The setting that the operators will read."""
    wanted, known = os.environ.get("GEMKILN_SHORTCUTS"), listed_by_library("gemkiln_shortcut")
    if wanted and wanted not in ("all", "none") and not set(wanted.split(",")) <= set(known):
        raise GemkilnError(
            f"GEMKILN_SHORTCUTS={wanted} is not understood. "
            f"Unset it, or give all, none, or a list from {','.join(known)}."
        )
    return wanted or "default"
