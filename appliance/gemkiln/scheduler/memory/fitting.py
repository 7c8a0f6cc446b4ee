"""Fits a memory plan to the memory that this machine and its GPU have free."""

from dataclasses import asdict, replace
from functools import partial
from typing import TypeVar

from rich.filesize import decimal

from gemkiln.backends.choice import gpu_or_error
from gemkiln.backends.cuda import gpu as cuda
from gemkiln.backends.cuda.engine import release_pages
from gemkiln.backends.cuda.gpu import Gpu, NoGpuError
from gemkiln.backends.cuda.kernel_choice import choose_kernels
from gemkiln.backends.machine import Memory, measure_memory
from gemkiln.bundle import contract
from gemkiln.bundle.folder import Bundle
from gemkiln.bundle.manifest import Precision, Target
from gemkiln.bundle.model import Model
from gemkiln.errors import GemkilnError
from gemkiln.scheduler.memory.cuda_plan import CudaPlan
from gemkiln.scheduler.memory.plan import MemoryPlan

Plan = TypeVar("Plan", bound=MemoryPlan)

LEAST_PREPARATION, USUAL_PREPARATION, MOST_PREPARATION = 128 << 20, 768 << 20, 4 << 30


def least_plan(model: Model, weights: int, precision: Precision, target: Target) -> MemoryPlan:
    cache = contract.cache_element(precision, target)
    if target == "cuda":
        return CudaPlan(model, weights, cache, precision=precision)
    return MemoryPlan(model, weights, cache)


def room_for(plan: MemoryPlan) -> tuple[MemoryPlan, Memory | None]:
    """The plan as it would be on this machine, and the memory for it, if it has the device."""
    if not isinstance(plan, CudaPlan):
        return _preparing(plan, (memory := measure_memory()).available, plan.total), memory
    if isinstance(gpu := gpu_or_error(), NoGpuError):
        return plan, None
    return _on_gpu(plan, gpu)


def _on_gpu(plan: CudaPlan, gpu: Gpu, given: int | None = None) -> tuple[CudaPlan, Memory]:
    if own := gpu.own_memory():
        return _preparing(plan, measure_memory().available, plan.host), own
    plan, memory = replace(plan, unified=True, held_against="memory"), measure_memory()
    return _preparing(plan, given or memory.available, plan.total), memory


def _preparing(plan: Plan, available: int, needed: int) -> Plan:
    """A sixth of the host's memory that is not `needed` otherwise. Where that is under the usual
    room it gets up to half, so that it seldom keeps a model from starting.
    """
    spare = available - needed
    room = min(max(spare // 6, USUAL_PREPARATION), spare // 2, MOST_PREPARATION)
    return replace(plan, preparation=max(room, LEAST_PREPARATION))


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
    precision, adapter = manifest.precision, manifest.adapter
    if adapter and adapter.adapts_experts and manifest.target == "cuda" and precision != "full":
        precision = "q8"  # an adapter's copies of the experts are in int8
    plan = least_plan(bundle.model, manifest.size, precision, manifest.target)
    plan = replace(plan, chunk_tokens=chunk_tokens, has_adapter=bool(adapter))
    plan = replace(plan, context=context or plan.context, blocks=bundle.blocks)
    plan = replace(plan, cache_element=contract.Element.INT8) if cache_bits else plan
    if not isinstance(plan, CudaPlan):
        available = given or measure_memory().available
        return _preparing(plan, available, plan.total).fitted(available, context, slots)
    gpu, has_experts = cuda.find_gpu(), bool(bundle.model.text.experts)
    choose = partial(
        choose_kernels,
        gpu,
        precision,
        has_experts=has_experts,
        has_codes=bool(cache_bits),
        is_hybrid=bool(bundle.model.text.delta_net),
    )
    # Asking for its memory would take such a GPU, and lock the self-test's process out.
    tested = choose() if gpu.exclusive else None
    release_pages(bundle.folder)  # before the cache is allocated
    plan, memory = _on_gpu(plan, gpu, given)
    available = given or memory.available
    plan.fitted(available, context, slots)  # the self-test allocates too
    if not plan.unified and plan.host > (host := measure_memory().available):
        raise GemkilnError(
            f"Beside the GPU's memory, this model needs {decimal(plan.host)} of the system's, and "
            f"{decimal(host)} is available. Close other programs."
        )
    plan = replace(plan, **asdict(tested or choose()))
    return plan.fitted(available, context, slots)
