"""The findings of `gemkiln doctor`: what runs here, what fits, and how fast it would be."""

import platform
import shutil
import subprocess
from collections.abc import Callable
from importlib.metadata import version
from typing import Any, get_args

from gemkiln.backends import library, sessions
from gemkiln.backends.choice import gpu_or_error
from gemkiln.backends.cuda import selftest
from gemkiln.backends.cuda.gpu import Gpu, NoGpuError
from gemkiln.backends.machine import measure_memory, usable_cores
from gemkiln.bundle.manifest import Precision, Target
from gemkiln.bundle.model import Model
from gemkiln.diagnostics.projection import measure_rates, project
from gemkiln.errors import GemkilnError
from gemkiln.paths import home
from gemkiln.scheduler.memory.fitting import least_plan, room_for
from gemkiln.store.last_used import default_model

# A shard of 5 GB, and as much again kept for later ones. `pull --dry-run` has the exact figure.
PULL_ROOM = 10**10


def examine(
    model: Model,
    bundle_size: Callable[[Model, Precision, Target], int],
    *,
    free_disk: int,
    home_is_writable: bool,
) -> dict[str, Any]:
    """For `model`, whose bundles' sizes only the exporter knows."""
    memory, problems = measure_memory(), []
    kernels: dict[str, Any] = {"instruction_set": None, "available": []}
    gpu, faults, built, speed = gpu_or_error(), {}, "unknown", None
    target: Target = "cuda" if isinstance(gpu, Gpu) else "cpu"
    try:
        built = selftest.kernel_build()
        kernels["available"] = library.instruction_sets()
        kernels["instruction_set"] = library.instruction_set()
        if isinstance(gpu, Gpu):
            checks = selftest.all_checks()
            faults = selftest.self_test(gpu, checks, anew=True)
        else:
            speed = project(model, measure_rates(usable_cores(), memory.available))
    except (GemkilnError, OSError) as error:
        problems.append(str(error))
    if failed := [name for name, fault in faults.items() if fault]:
        problems.append(f"The GPU failed the self-test of {', '.join(failed)}. Please report it.")
    if not home_is_writable:
        problems.append(f"{home()} cannot be written. Set GEMKILN_HOME to a folder of your own.")
    return {
        "gemkiln": version("gemkiln"),
        "onnxruntime": sessions.RUNTIME_VERSION,
        "python": platform.python_version(),
        "device": target,
        "architecture": platform.machine(),
        "threads": usable_cores(),
        "gpus": _gpus(),
        "cuda": {"kernels": built, **_cuda(gpu, faults)},
        "kernels": kernels,
        "memory": vars(memory),
        "disk": {"folder": str(home()), "free": free_disk},
        "default_model": str(default_model()),
        "diffusiongemma": {
            precision: _fit(
                model, bundle_size(model, precision, target), precision, target, free_disk
            )
            for precision in get_args(Precision)
        },
        "projected_speed": speed,
        "problems": problems,
    }


def _gpus() -> list[str]:
    if not (tool := shutil.which("nvidia-smi")):
        return []
    try:
        command = [tool, "--query-gpu=name", "--format=csv,noheader"]
        return subprocess.check_output(command, text=True, timeout=10).splitlines()
    except (OSError, subprocess.SubprocessError):
        return []


def _cuda(gpu: Gpu | NoGpuError, faults: selftest.Faults) -> dict[str, Any]:
    if isinstance(gpu, NoGpuError):
        return {"gpu": None, "reason": gpu.reason, "remedy": gpu.remedy}
    own = gpu.own_memory()
    return {"gpu": gpu.describe(), "memory": own and vars(own), "self_test": faults}


def _fit(
    model: Model, size: int, precision: Precision, target: Target, disk: int
) -> dict[str, Any]:
    least, memory = room_for(least_plan(model, size, precision, target))
    available = memory.available if memory else 0
    plan, largest = least.within(available), least.largest(available)
    return {
        "bundle_size": size,
        "disk_to_pull": size + PULL_ROOM,
        "fits_disk": size + PULL_ROOM <= disk,
        "least_memory": least.model_total,
        "fits_memory": plan is not None,
        "context": plan and plan.context,
        "slots": plan and plan.slots,
        "largest_context": largest and largest.context,
    }
