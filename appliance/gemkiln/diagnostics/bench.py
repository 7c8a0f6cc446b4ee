"""What `gemkiln bench` measures of a bundle, and in which order."""

import resource
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gemkiln.backends.cuda import gpu
from gemkiln.backends.library import instruction_set, shortcuts
from gemkiln.backends.machine import usable_cores
from gemkiln.bundle.manifest import GENERATED
from gemkiln.diagnostics.timing import (
    TimedAppliance,
    project_replies,
    time_decoding,
    time_prompt,
    time_replies,
)
from gemkiln.options import Mode
from gemkiln.scheduler.memory.cuda_plan import CudaPlan

PROMPTS = (
    "Count from 1 to 100",
    "Explain how a refrigerator works.",
    "Write a Python function that merges two sorted lists.",
)


@dataclass(frozen=True, kw_only=True)
class Workload:
    """No `mode` means the model's own, and with a drafter or `prompts` left to right too."""

    mode: Mode | None
    prompt_tokens: int
    steps: int
    prompts: Sequence[str]
    tokens: int
    draft_tokens: int


def measure(
    bundle: Path | str,
    device: str,
    threads: int | None,
    work: Workload,
    on_loaded: Callable[[str], None],
) -> dict[str, Any]:
    """`on_loaded` is told why the model runs on its device."""
    started = time.perf_counter()
    with TimedAppliance(bundle, device, threads=threads) as appliance:
        figures: dict[str, Any] = {
            "model": appliance.name,
            "device": appliance.device,
            **_hardware(appliance),
            "threads": threads or usable_cores(),
            "load_seconds": round(time.perf_counter() - started, 2),
        }
        on_loaded(appliance.device_reason)
        figures |= _speeds(appliance, work)
        if appliance.device == "cuda" and (memory := gpu.find_gpu().own_memory()):
            figures["gpu_memory_in_use_gb"] = round((memory.total - memory.available) / 1e9, 2)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    figures["peak_memory_gb"] = round(peak * (1 if sys.platform == "darwin" else 1024) / 1e9, 2)
    return figures


def _speeds(appliance: TimedAppliance, work: Workload) -> dict[str, Any]:
    mode, prompts = work.mode or appliance.modes[0], work.prompts or PROMPTS
    figures = time_prompt(appliance, mode, work.prompt_tokens, work.steps)
    if mode == "diffusion" and appliance.bundle.manifest.source.name == GENERATED:
        figures |= project_replies(figures)
    elif mode == "diffusion":
        figures |= time_replies(appliance, prompts, max(work.tokens, figures["canvas_length"]))
    in_both = work.mode is None and (appliance.has_drafter or work.prompts)
    if mode == "autoregressive" or in_both:
        figures |= time_decoding(appliance, prompts, work.tokens, work.draft_tokens)
    return figures


def _hardware(appliance: TimedAppliance) -> dict[str, Any]:
    if not isinstance(plan := appliance.plan, CudaPlan):
        return {"kernels": instruction_set(), "shortcuts": shortcuts()}
    return {
        "gpu": gpu.find_gpu().describe(),
        "kernels": ", ".join(plan.kernels) or "none",
        "cuda_graphs": plan.cuda_graphs,
        "planned_memory_gb": round(plan.total / 1e9, 2),
    }
