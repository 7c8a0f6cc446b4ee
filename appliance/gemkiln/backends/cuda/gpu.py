"""Finds the GPU and NVIDIA's libraries, and calls the CUDA runtime."""

import ctypes
import io
import sys
from contextlib import redirect_stdout
from dataclasses import dataclass
from functools import cache
from platform import machine
from typing import Any

from gemkiln.backends.machine import Memory
from gemkiln.backends.sessions import onnxruntime
from gemkiln.errors import GemkilnError

PROVIDER = "CUDAExecutionProvider"
DRIVER, RUNTIME = "libcuda.so.1", "libcudart.so.13"
# All else that ONNX Runtime's provider links. If one is missing it takes to the CPU.
LIBRARIES = (RUNTIME, "libcublasLt.so.13", "libcublas.so.13", "libcurand.so.10")
LEAST_DRIVER, LEAST_CAPABILITY = 13_000, 80
# The GPUs with bf16 that ONNX Runtime's wheel for each processor has code for. It has no PTX, so
# the driver cannot compile it for another.
RUNTIME_CAPABILITIES = {
    "x86_64": (80, 86, 89, 90, 120),
    "aarch64": (87, 89, 90, 100, 103, 110, 120, 121),
}
# From cudaDeviceAttr and cudaError.
INTEGRATED, COMPUTE_MODE, MAJOR, MINOR = 18, 20, 75, 76
OUT_OF_MEMORY = 2


class NoGpuError(GemkilnError):
    def __init__(self, reason: str, remedy: str) -> None:
        super().__init__(f"No GPU can be used: {reason}. {remedy}.")
        self.reason, self.remedy = reason, remedy


@dataclass(frozen=True)
class Gpu:
    """The first that CUDA_VISIBLE_DEVICES leaves. `capability` is 80 for an A100."""

    name: str
    capability: int
    driver: int
    integrated: bool
    # Whether it serves one process at a time.
    exclusive: bool = False

    def describe(self) -> str:
        return f"{self.name} (sm_{self.capability})"

    def own_memory(self) -> Memory | None:
        """None where it shares the system's. Its own report then counts cached files as used, or
        has no totals at all.
        """
        free, total = ctypes.c_size_t(), ctypes.c_size_t()
        if self.integrated:
            return None
        if status := _runtime().cudaMemGetInfo(ctypes.byref(free), ctypes.byref(total)):
            _runtime().cudaGetLastError()  # or ONNX Runtime would take it for a kernel's
        if status == OUT_OF_MEMORY:
            raise _failure("cudaMemGetInfo", status)
        return Memory(total.value, free.value) if total.value and not status else None


def find_gpu() -> Gpu:
    """It takes none of the GPU's memory."""
    runtime, count, driver = _runtime(), ctypes.c_int(), ctypes.c_int()
    runtime.cudaDriverGetVersion(ctypes.byref(driver))
    if driver.value < LEAST_DRIVER:
        release = f"{driver.value // 1000}.{driver.value % 1000 // 10}"
        raise NoGpuError(
            f"the NVIDIA driver is for CUDA {release}, and 13.0 is needed",
            "Install driver 580 or later",
        )
    status = runtime.cudaGetDeviceCount(ctypes.byref(count))
    if status or not count.value:
        raise NoGpuError(
            f"the NVIDIA driver offers no device ({_explained(status)})",
            "Check nvidia-smi and CUDA_VISIBLE_DEVICES",
        )
    properties = ctypes.create_string_buffer(4096)  # more than it fills; the name comes first
    call("cudaGetDeviceProperties", properties, 0)
    integrated, major, minor = map(_attribute, (INTEGRATED, MAJOR, MINOR))
    name = properties.value.decode(errors="replace")
    gpu = Gpu(
        name, 10 * major + minor, driver.value, bool(integrated), bool(_attribute(COMPUTE_MODE))
    )
    check_supported(gpu)
    return gpu


def check_supported(gpu: Gpu) -> None:
    served = RUNTIME_CAPABILITIES.get(machine(), ())
    remedy = f"Use a GPU of {', '.join(f'sm_{capability}' for capability in served)}"
    if gpu.capability < LEAST_CAPABILITY:
        raise NoGpuError(f"the {gpu.describe()} has no bf16 arithmetic", remedy)
    if served and gpu.capability not in served:
        raise NoGpuError(
            f"ONNX Runtime's wheel for {machine()} has no code for the {gpu.describe()}", remedy
        )


def call(function: str, *arguments: Any) -> None:
    """Plain integers go as 64 bits, which suits addresses, sizes and enumerations alike."""
    wide = (ctypes.c_size_t(value) if isinstance(value, int) else value for value in arguments)
    if status := getattr(_runtime(), function)(*wide):
        _runtime().cudaGetLastError()
        raise _failure(function, status)


def _failure(function: str, status: int) -> GemkilnError:
    remedy = (
        "Close other programs that use it, or choose a smaller context"
        if status == OUT_OF_MEMORY
        else "Start gemkiln again, and run `gemkiln doctor`"
    )
    return GemkilnError(f"The GPU failed in {function}: {_explained(status)}. {remedy}.")


def _attribute(number: int) -> int:
    value = ctypes.c_int()
    call("cudaDeviceGetAttribute", ctypes.byref(value), number, 0)
    return value.value


def _explained(status: int) -> str:
    return str(_runtime().cudaGetErrorString(status).decode())


@cache
def _runtime() -> Any:
    if sys.platform != "linux" or PROVIDER not in onnxruntime.get_available_providers():
        raise NoGpuError(
            "this ONNX Runtime has no CUDA provider",
            "On Linux, install onnxruntime-gpu in place of onnxruntime",
        )
    if not _loads(DRIVER):
        raise NoGpuError(
            f"there is no NVIDIA driver ({DRIVER} is missing)",
            "If this machine has an NVIDIA GPU, install driver 580 or later",
        )
    with redirect_stdout(io.StringIO()):  # where it would print what it misses
        onnxruntime.preload_dlls(cudnn=False)
    if missing := [name for name in LIBRARIES if not _loads(name)]:
        raise NoGpuError(
            f"{', '.join(missing)} cannot be loaded",
            "Install gemkiln's `cuda` extra: pip install 'gemkiln[cuda]'",
        )
    runtime = ctypes.CDLL(RUNTIME)
    runtime.cudaGetErrorString.restype = ctypes.c_char_p
    return runtime


def _loads(library: str) -> bool:
    try:
        ctypes.CDLL(library)
    except OSError:
        return False
    return True
