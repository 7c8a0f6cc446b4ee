"""`gemkiln doctor`"""

import json
from typing import Any

from rich.filesize import decimal

from gemkiln.cli.console import JsonOption, print_table
from gemkiln.diagnostics.checkup import examine
from gemkiln.errors import GemkilnError
from gemkiln.paths import home


def doctor(as_json: JsonOption = False) -> None:
    """Report the device, kernels, memory and disk, what of DiffusionGemma fits, and its speed."""
    from gemkiln_export.disk import free_space, is_writable
    from gemkiln_export.generated.geometry import FULL_SIZE
    from gemkiln_export.plan import bundle_size

    report = examine(
        FULL_SIZE, bundle_size, free_disk=free_space(home()), home_is_writable=is_writable(home())
    )
    if as_json:
        print(json.dumps(report, indent=1))
    else:
        print_table(_lines(report) + _speed_lines(report["projected_speed"]))
    if report["problems"]:
        raise GemkilnError(" ".join(report["problems"]))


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


def _speed_lines(speed: dict[str, Any] | None) -> list[list[str]]:
    if not speed:
        return []
    answer = f"an answer of {speed['answer_tokens']} tokens"
    return [
        [
            "Projected at q4",
            f"prompts at {speed['prefill_tokens_per_second']:,.0f} tokens/s; a denoising step in "
            f"{speed['step_seconds']} s, with {speed['assumed_steps_per_canvas']} to a canvas",
        ],
        *(
            [
                "",
                f"{name}: {own['tokens_per_second']} tokens/s, "
                f"{answer} in {own['answer_seconds']:,.0f} s",
            ]
            for name, own in speed["settings"].items()
        ),
        ["Answers soonest", speed["soonest"]],
    ]
