"""What runs on this GPU, by its self-test. A kernel of ours that fails runs as its ONNX body."""

import logging
from dataclasses import dataclass

from gemkiln.backends.cuda import selftest
from gemkiln.backends.cuda.gpu import Gpu
from gemkiln.backends.cuda.switches import is_set, switch
from gemkiln.bundle.manifest import Precision
from gemkiln.errors import GemkilnError

ATTENTION = ("MaskedAttention", "SharedAttention")
OPERATORS = (
    *ATTENTION,
    "Sample",
    "Draw",
    "AddNorm",
    "NormHeads",
    "GatedGelu",
    "Route",
    "SoftEmbedding",
)
GRAPHS_SWITCH = "GEMKILN_CUDA_GRAPHS"


@dataclass(frozen=True)
class KernelChoice:
    kernels: tuple[str, ...]
    fused_products: bool
    cuda_graphs: bool


def choose_kernels(
    gpu: Gpu, precision: Precision, *, has_experts: bool, has_codes: bool, is_hybrid: bool = False
) -> KernelChoice:
    """`has_codes` asks for the 8-bit cache. Raises where nothing can stand in for what fails."""
    graphs = switch(GRAPHS_SWITCH) if is_set(GRAPHS_SWITCH) else None
    built = () if switch("GEMKILN_CUDA_BODIES") else selftest.built_kernels()
    wanted = {
        selftest.experts_check(precision): has_experts,
        selftest.FUSED_PRODUCTS_CHECK: precision != "full",
        selftest.CODES_CHECK: has_codes and built,
        selftest.DELTA_NET: is_hybrid and built,
        selftest.GRAPHS_CHECK: graphs is None and built,
    }
    faults = selftest.self_test(gpu, [*built, *filter(wanted.get, wanted)])
    kernels = _sound_kernels(gpu, built, faults)
    if has_experts and (fault := faults[selftest.experts_check(precision)]):
        raise _no_stand_in(f"experts at {precision}", gpu, fault)
    if has_codes and (faults.get(selftest.CODES_CHECK) or not {*ATTENTION} <= {*kernels}):
        raise GemkilnError(
            f"The 8-bit cache needs gemkiln's attention kernels, which are not in use or failed "
            f"their self-test on the {gpu.describe()}. Leave out cache_bits.",
            param="cache_bits",
        )
    if is_hybrid and (fault := faults.get(selftest.DELTA_NET, "gemkiln's kernels are not in use")):
        raise GemkilnError(
            f"This model needs the DeltaNet kernel, which cannot run on the {gpu.describe()}: "
            f"{fault}. Run `gemkiln doctor`, or use a bundle for the CPU."
        )
    fused = _fuses_products(gpu, faults.get(selftest.FUSED_PRODUCTS_CHECK))
    if graphs and kernels != OPERATORS:
        _warn("CUDA graphs are off, because they cannot hold an operator's standard-ONNX body.")
    if graphs is None:
        graphs = not faults.get(selftest.GRAPHS_CHECK)
    return KernelChoice(kernels, fused, graphs and kernels == OPERATORS)


def _sound_kernels(gpu: Gpu, built: tuple[str, ...], faults: selftest.Faults) -> tuple[str, ...]:
    for name in filter(faults.get, built):
        _warn(
            f"The {name} kernel failed its self-test on the {gpu.describe()}: {faults[name]}. "
            "Its standard-ONNX body runs in its place, which is slower and takes more memory."
        )
    if not selftest.built_kernels():
        _warn(
            f"gemkiln's CUDA kernels were {selftest.kernel_build()}. Their standard-ONNX bodies "
            "run, which are slower. To get the kernels, install gemkiln again with nvcc on PATH."
        )
    return tuple(name for name in OPERATORS if name in built and not faults[name])


def _fuses_products(gpu: Gpu, fault: str | None) -> bool:
    if not fault:
        return True
    [plain_fault] = selftest.self_test(gpu, [selftest.PLAIN_PRODUCTS_CHECK]).values()
    if plain_fault:
        raise _no_stand_in("quantised products", gpu, plain_fault)
    _warn(
        f"ONNX Runtime's fused products failed the self-test on the {gpu.describe()}: {fault}. "
        "Its plain ones run in their place, which are slower for a canvas or a prompt."
    )
    return False


def _no_stand_in(what: str, gpu: Gpu, fault: str) -> GemkilnError:
    return GemkilnError(
        f"ONNX Runtime's {what} failed the self-test on the {gpu.describe()}: {fault}. Nothing can "
        "stand in for them. Use a precision that `gemkiln doctor` shows to pass, or a bundle for "
        "the CPU."
    )


def _warn(message: str) -> None:
    logging.getLogger("gemkiln").warning("%s", message)
