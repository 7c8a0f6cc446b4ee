"""Which of our CUDA kernels run on this GPU. The others run as their standard-ONNX bodies."""

import logging

from gemkiln.backends.cuda import selftest
from gemkiln.backends.cuda.gpu import Gpu
from gemkiln.backends.cuda.switches import switch
from gemkiln.bundle.manifest import Precision
from gemkiln.errors import GemkilnError

OPERATORS = ("MaskedAttention", "SharedAttention", "Sample", "Draw")


def sound_kernels(gpu: Gpu, precision: Precision | None) -> tuple[str, ...]:
    """Those that pass the self-test. `precision` is that of the model's experts, if it has any."""
    built = () if switch("GEMKILN_CUDA_BODIES") else selftest.built_kernels()
    experts = [selftest.experts_check(precision)] if precision else []
    faults = selftest.self_test(gpu, [*experts, *built])
    for name in filter(faults.get, built):
        _warn(
            f"The {name} kernel failed its self-test on the {gpu.describe()}: {faults[name]}. "
            "Its standard-ONNX body runs in its place, which is slower and takes more memory."
        )
    for fault in filter(None, map(faults.get, experts)):
        raise GemkilnError(
            f"ONNX Runtime's experts at {precision} failed the self-test on the {gpu.describe()}: "
            f"{fault}. Nothing can stand in for them. Use a precision that "
            "`gemkiln doctor` shows to pass, or a bundle for the CPU."
        )
    if not selftest.built_kernels():
        _warn(
            f"gemkiln's CUDA kernels were {selftest.kernel_build()}. Their standard-ONNX bodies "
            "run, which are slower. To get the kernels, install gemkiln again with nvcc on PATH."
        )
    return tuple(name for name in OPERATORS if name in built and not faults[name])


def uses_cuda_graphs(kernels: tuple[str, ...]) -> bool:
    wanted = switch("GEMKILN_CUDA_GRAPHS")
    if wanted and kernels != OPERATORS:
        _warn("CUDA graphs are off, because they cannot hold an operator's standard-ONNX body.")
    return wanted and kernels == OPERATORS


def _warn(message: str) -> None:
    logging.getLogger("gemkiln").warning("%s", message)
