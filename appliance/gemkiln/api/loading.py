"""Which device runs a bundle, why, and with what plan for its memory."""

import logging
import os
import re
import shlex
from dataclasses import replace
from pathlib import Path

from rich.filesize import decimal

from gemkiln.backends.cuda import selftest
from gemkiln.backends.cuda.engine import release_pages
from gemkiln.backends.cuda.gpu import Gpu, NoGpuError, find_gpu
from gemkiln.backends.machine import Memory, measure_memory
from gemkiln.bundle import contract
from gemkiln.bundle.folder import Bundle, open_bundle
from gemkiln.bundle.manifest import Precision, Target
from gemkiln.bundle.model import Model
from gemkiln.errors import BundleError, GemkilnError
from gemkiln.scheduler.memory.cuda_plan import OPERATORS, CudaPlan
from gemkiln.scheduler.memory.plan import MemoryPlan
from gemkiln.store.names import STARTER

NAMES: dict[Target, str] = {"cpu": "the CPU", "cuda": "an NVIDIA GPU"}


def usual_target() -> Target:
    return "cuda" if isinstance(gpu_or_error(), Gpu) else "cpu"


def target_for(device: str) -> Target:
    """Raises if the device cannot be used."""
    if device not in ("auto", *NAMES):
        raise GemkilnError(f"There is no device {device!r}. Use auto, cpu or cuda.")
    if device == "cuda":
        find_gpu()
    return "cpu" if device == "cpu" else usual_target()


def open_for(model: str | Path, device: str) -> tuple[Bundle, str]:
    """The bundle, whose target is the device that runs it, and a sentence on why."""
    bundle = open_bundle(model, starter_target=target_for(device))
    gpu = None if device == "cpu" else gpu_or_error()
    target = bundle.manifest.target
    made_for = f"{bundle.folder} was exported for {NAMES[target]}"
    if device not in ("auto", target):
        raise BundleError(
            f"{made_for}, and the device {device} cannot run it. Use the device {target}, "
            f"or get one for {device} with: {_command_for_other_target(bundle)}"
        )
    if isinstance(gpu, NoGpuError):
        if target == "cuda":
            raise BundleError(
                f"{made_for}, and {gpu.reason}. {gpu.remedy}, or get one for the CPU with: "
                f"{_command_for_other_target(bundle)}"
            )
        return bundle, f"Running on the CPU, because {gpu.reason}."
    if gpu is None:
        return bundle, "Running on the CPU, as asked."
    if target == "cpu":
        return bundle, (
            f"Running on the CPU, because this bundle was exported for it; to use the "
            f"{gpu.describe()}, run: {_command_for_other_target(bundle)}"
        )
    why = "because it can be used" if model == STARTER else "because this bundle is for a GPU"
    return bundle, f"Running on the {gpu.describe()}, {'as asked' if device == 'cuda' else why}."


def least_plan(model: Model, weights: int, precision: Precision, target: Target) -> MemoryPlan:
    cache = contract.cache_element(precision, target)
    if target == "cuda":
        return CudaPlan(model, weights, cache, precision=precision)
    return MemoryPlan(model, weights, cache)


def room_for(plan: MemoryPlan) -> tuple[MemoryPlan, Memory | None]:
    """The plan as it would be on this machine, and the memory for it, if it has the device."""
    if not isinstance(plan, CudaPlan):
        return plan, measure_memory()
    if isinstance(gpu := gpu_or_error(), NoGpuError):
        return plan, None
    return _on_gpu(plan, gpu)


def _on_gpu(plan: CudaPlan, gpu: Gpu) -> tuple[CudaPlan, Memory]:
    if own := gpu.own_memory():
        return plan, own
    return replace(plan, unified=True, pool="memory"), measure_memory()


def fitted_plan(
    bundle: Bundle,
    *,
    context: int | None,
    slots: int | None,
    chunk_tokens: int,
    cache_bits: int | None,
    memory_gb: float | None,
) -> MemoryPlan:
    """Refuses what does not fit, before anything is allocated."""
    manifest, given = bundle.manifest, int(memory_gb * 1e9) if memory_gb else None
    plan = least_plan(bundle.model, manifest.size, manifest.precision, manifest.target)
    plan = replace(plan, chunk_tokens=chunk_tokens)
    if not isinstance(plan, CudaPlan):
        plan = replace(plan, cache_element=contract.Element.INT8) if cache_bits else plan
        return plan.fitted(given or measure_memory().available, context, slots)
    if cache_bits:
        raise GemkilnError("There is no 8-bit cache on a GPU. Leave out cache_bits.")
    gpu = find_gpu()
    # Asking for its memory would take such a GPU, and lock the self-test's process out.
    tested = _sound_kernels(gpu, manifest.precision) if gpu.exclusive else None
    release_pages(bundle.folder)  # before the cache is allocated
    plan, memory = _on_gpu(plan, gpu)
    available = given or memory.available
    plan.fitted(available, context, slots)  # the self-test allocates too
    if not plan.unified and plan.host > (host := measure_memory().available):
        raise GemkilnError(
            f"Beside the GPU's memory, this model needs {decimal(plan.host)} of the system's, and "
            f"{decimal(host)} is available. Close other programs."
        )
    kernels = _sound_kernels(gpu, manifest.precision) if tested is None else tested
    graphs = _switch("GEMKILN_CUDA_GRAPHS")
    if graphs and kernels != OPERATORS:
        _warn("CUDA graphs are off, because they cannot hold an operator's standard-ONNX body.")
    plan = replace(plan, kernels=kernels, cuda_graphs=graphs and kernels == OPERATORS)
    return plan.fitted(available, context, slots)


def _sound_kernels(gpu: Gpu, precision: Precision) -> tuple[str, ...]:
    built = () if _switch("GEMKILN_CUDA_BODIES") else selftest.built_kernels()
    faults = selftest.self_test(gpu, [experts := selftest.experts_check(precision), *built])
    for name in filter(faults.get, built):
        _warn(
            f"The {name} kernel failed its self-test on the {gpu.describe()}: {faults[name]}. "
            "Its standard-ONNX body runs in its place, which is slower and takes more memory."
        )
    if faults[experts]:
        raise GemkilnError(
            f"ONNX Runtime's experts at {precision} failed the self-test on the {gpu.describe()}: "
            f"{faults[experts]}. Nothing can stand in for them. Use a precision that "
            "`gemkiln doctor` shows to pass, or a bundle for the CPU."
        )
    if not selftest.built_kernels():
        _warn(
            f"gemkiln's CUDA kernels were {selftest.kernel_build()}. Their standard-ONNX bodies "
            "run, which are slower. To get the kernels, install gemkiln again with nvcc on PATH."
        )
    return tuple(name for name in OPERATORS if name in built and not faults[name])


def _switch(name: str) -> bool:
    if (value := os.environ.get(name) or "0") not in ("0", "1"):
        raise GemkilnError(f"{name}={value} cannot be used. Set it to 1 or 0, or unset it.")
    return value == "1"


def _warn(message: str) -> None:
    logging.getLogger("gemkiln").warning("%s", message)


def gpu_or_error() -> Gpu | NoGpuError:
    try:
        return find_gpu()
    except NoGpuError as error:
        return error


def _command_for_other_target(bundle: Bundle) -> str:
    manifest = bundle.manifest
    other = "cuda" if manifest.target == "cpu" else "cpu"
    stem = re.sub(r"[^\w.+-]+", "-", bundle.folder.name).removesuffix(f"-{manifest.target}")
    words = ["gemkiln", "pull", manifest.source.name, "--target", other]
    words += ["--precision", manifest.precision, "--name", f"{stem.lstrip('.+-')[:90]}-{other}"]
    return shlex.join(
        [*words, *(["--drafter", manifest.drafter.source.name] if manifest.drafter else [])]
    )
