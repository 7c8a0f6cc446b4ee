"""`gemkiln doctor`"""

import json
import platform
import shutil
import subprocess
from importlib.metadata import version
from typing import Any, get_args

from rich.filesize import decimal

from gemkiln.backends import library, sessions
from gemkiln.backends.choice import gpu_or_error
from gemkiln.backends.cuda import selftest
from gemkiln.backends.cuda.gpu import Gpu, NoGpuError
from gemkiln.backends.machine import measure_memory, usable_cores
from gemkiln.bundle.manifest import Precision, Target
from gemkiln.cli.console import JsonOption, print_table
from gemkiln.errors import GemkilnError
from gemkiln.paths import home
from gemkiln.scheduler.memory.fitting import least_plan, room_for
from gemkiln.store.last_used import default_model

# A shard of 5 GB, and as much again kept for later ones. `pull --dry-run` has the exact figure.
PULL_ROOM = 10**10


def doctor(as_json: JsonOption = False) -> None:
    """Report the device, kernels, memory and disk, and what of DiffusionGemma fits."""
    from gemkiln_export.disk import free_space, is_writable

    memory, problems = measure_memory(), []
    kernels: dict[str, Any] = {"instruction_set": None, "available": []}
    gpu, faults, built = gpu_or_error(), {}, "unknown"
    target: Target = "cuda" if isinstance(gpu, Gpu) else "cpu"
    try:
        built = selftest.kernel_build()
        kernels["available"] = library.instruction_sets()
        kernels["instruction_set"] = library.instruction_set()
        if isinstance(gpu, Gpu):
            checks = selftest.all_checks()
            faults = selftest.self_test(gpu, checks, anew=True)
    except (GemkilnError, OSError) as error:
        problems.append(str(error))
    if failed := [name for name, fault in faults.items() if fault]:
        problems.append(f"The GPU failed the self-test of {', '.join(failed)}. Please report it.")
    if not is_writable(home()):
        problems.append(f"{home()} cannot be written. Set GEMKILN_HOME to a folder of your own.")
    disk = free_space(home())
    report = {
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
        "disk": {"folder": str(home()), "free": disk},
        "default_model": str(default_model()),
        "diffusiongemma": {p: _fit(p, target, disk) for p in get_args(Precision)},
        "problems": problems,
    }
    if as_json:
        print(json.dumps(report, indent=1))
    else:
        print_table(_lines(report))
    if problems:
        raise GemkilnError(" ".join(problems))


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


def _gpu_lines(report: dict[str, Any]) -> list[list[str]]:
    cuda, built = report["cuda"], ["CUDA kernels", report["cuda"]["kernels"]]
    if not cuda["gpu"]:
        seen = f"{', '.join(report['gpus'])}, unused" if report["gpus"] else "none found"
        return [["GPU", f"{seen}: {cuda['reason']}. {cuda['remedy']}."], built]
    own = cuda["memory"]
    room = own and f"{decimal(own['available'])} available of {decimal(own['total'])}"
    results = [
        [f"Self-test {name}", f"failed: {fault}" if fault else "passed"]
        for name, fault in cuda["self_test"].items()
    ]
    return [["GPU", f"{cuda['gpu']}, {room or 'sharing the memory below'}"], built, *results]


def _fit(precision: Precision, target: Target, disk: int) -> dict[str, Any]:
    from gemkiln_export.generated.geometry import FULL_SIZE
    from gemkiln_export.plan import bundle_size

    size = bundle_size(FULL_SIZE, precision, target)
    least, memory = room_for(least_plan(FULL_SIZE, size, precision, target))
    available = memory.available if memory else 0
    plan, largest = least.within(available), least.largest(available)
    return {
        "bundle_size": size,
        "disk_to_pull": size + PULL_ROOM,
        "fits_disk": size + PULL_ROOM <= disk,
        "least_memory": least.total,
        "fits_memory": plan is not None,
        "context": plan and plan.context,
        "slots": plan and plan.slots,
        "largest_context": largest and largest.context,
    }


def _lines(report: dict[str, Any]) -> list[list[str]]:
    kernels, memory, disk = report["kernels"], report["memory"], report["disk"]
    versions = f"Python {report['python']}, ONNX Runtime {report['onnxruntime']}"
    cpu = f"CPU, {report['architecture']}, {report['threads']} threads"
    runnable = ", ".join(kernels["available"])
    lines = [
        ["gemkiln", f"{report['gemkiln']} ({versions})"],
        ["Device", cpu if report["device"] == "cpu" else f"CUDA (and the {cpu})"],
        *_gpu_lines(report),
        ["Kernels", f"{kernels['instruction_set'] or 'none'} (this processor runs {runnable})"],
        ["Memory", f"{decimal(memory['available'])} available of {decimal(memory['total'])}"],
        ["Disk", f"{decimal(disk['free'])} free for {disk['folder']}"],
        ["Default model", report["default_model"]],
    ]
    for precision, fit in report["diffusiongemma"].items():
        verdict = (
            f"fits: a context of {fit['context']:,} for {fit['slots']} at once, or up to "
            f"{fit['largest_context']:,} for one"
            if fit["fits_memory"]
            else f"does not fit: it needs {decimal(fit['least_memory'])} of memory"
        )
        room = "" if fit["fits_disk"] else ", more than is free"
        lines.append(
            [
                f"DiffusionGemma {precision}",
                f"{verdict}; pulling takes about {decimal(fit['disk_to_pull'])} of disk{room}",
            ]
        )
    return lines
