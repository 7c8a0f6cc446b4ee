"""Stand-ins for NVIDIA's libraries, over which ONNX Runtime's real CUDA provider runs with no GPU.

All host code runs: placement, shape checks, dispatch, allocation and capture. No kernel does.
"""

import ctypes
import os
import re
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import astuple, dataclass, fields
from importlib import resources
from pathlib import Path
from typing import NamedTuple

HERE = Path(__file__).parent
HEADERS = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda")) / "include"
RUNTIME, DRIVER = "libcudart.so.13", "libcuda.so.1"
# Each has the functions whose names begin so, and that no earlier one has.
LIBRARIES = {
    RUNTIME: ("cuda", "__cuda"),
    "libcublasLt.so.13": ("cublasLt",),
    "libcublas.so.13": ("cublas",),
    "libcurand.so.10": ("curand",),
    DRIVER: ("cu",),
}
# Our own operators look these up, and the provider does not name them.
ALSO_CALLED = ("cuFuncSetAttribute", "cuMemcpyDtoDAsync_v2", "cuStreamGetCtx")


@dataclass(frozen=True)
class Counts:
    """Bytes held now and at most, bytes copied, and events. runtime.cc has the same order."""

    held: int
    peak: int
    to_device: int
    to_host: int
    on_device: int
    largest_upload: int
    launches: int
    waits: int
    timings: int
    captures: int
    replays: int
    capture_faults: int

    def __sub__(self, earlier: "Counts") -> "Counts":
        return Counts(*(a - b for a, b in zip(astuple(self), astuple(earlier), strict=True)))


class Event(NamedTuple):
    """A launch with its kernel's name; an upload, download, copy or fill with its bytes; a wait."""

    kind: str
    detail: str


def counts() -> Counts:
    """Of this process, which must have the `environment`."""
    figures = (ctypes.c_int64 * len(fields(Counts)))()
    ctypes.CDLL(RUNTIME).null_cuda_counts(figures)
    return Counts(*figures)


@contextmanager
def traced() -> Iterator[list[Event]]:
    """The list is filled when the block ends."""
    switch = ctypes.CDLL(RUNTIME).null_cuda_trace
    switch.restype = ctypes.c_char_p
    switch(True)
    yield (events := [])
    events += [Event(*line.split(" ", 1)) for line in switch(False).decode().splitlines()]


def own_kernels_launched() -> list[str]:
    names = ctypes.CDLL(DRIVER).null_cuda_kernels
    names.restype = ctypes.c_char_p
    return sorted(names().decode().split())


def environment(folder: Path, sm: int = 80) -> dict[str, str]:
    """For a new process. Preloading wins over any real libraries that pip has installed."""
    preloaded = " ".join(str(folder / name) for name in LIBRARIES if (folder / name).exists())
    return os.environ | {"LD_PRELOAD": preloaded, "NULL_CUDA_SM": str(sm)}


def build(folder: Path, driver: Sequence[str | Path] = ()) -> Path:
    """`driver` is compiler arguments for one that runs kernels, and so needs real memory."""
    provider = resources.files("onnxruntime") / "capi/libonnxruntime_providers_cuda.so"
    symbols = subprocess.check_output(["nm", "-Du", str(provider)], text=True)
    wanted = {*re.findall(r" U (\w+)", symbols), *ALSO_CALLED}
    sources: dict[str, Sequence[str | Path]] = {
        RUNTIME: [HERE / "runtime.cc", f"-I{HEADERS}", *(["-DKEEP_DATA"] if driver else [])],
        DRIVER: driver or [HERE / "driver.cc"],
    }
    for library, prefixes in LIBRARIES.items():
        own = {name for name in wanted if name.startswith(prefixes)}
        wanted -= own
        _link(folder / library, sorted(own), sources.get(library, ()))
    return folder


def _default(function: str) -> str:
    """For one that the sources lack. It succeeds, and a handle that it is to make is not null."""
    work = ""
    if re.fullmatch(r"cublas(Lt)?Create.*", function):
        work = "*out = 1;"
    elif re.fullmatch(r"cublas(\w?[Gg]e(mm|mv|am)\w*|LtMatmul)", function):
        work = f'null_cuda_launch("{function}");'
    return f"__attribute__((weak)) int {function}(long* out) {{ {work} return 0; }}\n"


def _link(library: Path, functions: Sequence[str], sources: Sequence[str | Path]) -> None:
    defaults, versions = library.with_suffix(".c"), library.with_suffix(".versions")
    defaults.write_text("int null_cuda_launch(const char*);\n" + "".join(map(_default, functions)))
    versions.write_text(f"{library.name} {{ global: *; }};")
    compiled = library.with_suffix(".o")
    subprocess.run(["gcc", "-fPIC", "-c", defaults, "-o", compiled], check=True)
    linking = f"-Wl,-soname,{library.name},--version-script,{versions}"
    command = ["g++", "-std=c++20", "-shared", "-fPIC", linking, *sources, compiled, "-o", library]
    subprocess.run([str(word) for word in command], check=True)
