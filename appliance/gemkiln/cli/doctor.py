"""`gemkiln doctor`"""

import json
import platform
import shutil
import subprocess
from importlib.metadata import version
from typing import Any, get_args

from rich.filesize import decimal

from gemkiln.bundle import contract
from gemkiln.bundle.manifest import Precision
from gemkiln.cli.console import JsonOption, print_table
from gemkiln.errors import GemkilnError
from gemkiln.home import home
from gemkiln.runtime import sessions
from gemkiln.runtime.machine import measure_memory
from gemkiln.runtime.memory import MemoryPlan
from gemkiln.store import default_model

# A shard of 5 GB, and as much again kept for later ones. `pull --dry-run` has the exact figure.
PULL_ROOM = 10**10


def doctor(as_json: JsonOption = False) -> None:
    """Report the device, kernels, memory and disk, and what of DiffusionGemma fits."""
    from gemkiln_export.disk import free_space, is_writable

    memory, problems = measure_memory(), []
    kernels: dict[str, Any] = {"instruction_set": None, "available": []}
    try:
        kernels["available"] = sessions.instruction_sets()
        kernels["instruction_set"] = sessions.instruction_set()
    except (GemkilnError, OSError) as error:
        problems.append(str(error))
    if not is_writable(home()):
        problems.append(f"{home()} cannot be written. Set GEMKILN_HOME to a folder of your own.")
    disk = free_space(home())
    report = {
        "gemkiln": version("gemkiln"),
        "onnxruntime": sessions.RUNTIME_VERSION,
        "python": platform.python_version(),
        "device": "cpu",
        "architecture": platform.machine(),
        "threads": sessions.default_threads(),
        "gpus": _gpus(),
        "kernels": kernels,
        "memory": vars(memory),
        "disk": {"folder": str(home()), "free": disk},
        "default_model": str(default_model()),
        "diffusiongemma": {p: _fit(p, memory.available, disk) for p in get_args(Precision)},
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


def _fit(precision: Precision, memory: int, disk: int) -> dict[str, Any]:
    from gemkiln_export.generated.geometry import FULL_SIZE
    from gemkiln_export.plan import bundle_size

    size = bundle_size(FULL_SIZE, precision)
    least = MemoryPlan(FULL_SIZE, size, contract.cache_element(precision))
    plan, largest = least.within(memory), least.largest(memory)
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
    unused = f"{', '.join(report['gpus'])} (unused: this version runs on the CPU only)"
    runnable = ", ".join(kernels["available"])
    lines = [
        ["gemkiln", f"{report['gemkiln']} ({versions})"],
        ["Device", f"CPU, {report['architecture']}, {report['threads']} threads"],
        ["GPU", unused if report["gpus"] else "none found"],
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
