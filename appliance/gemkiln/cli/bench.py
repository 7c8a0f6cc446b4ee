"""`gemkiln bench`"""

import json
import resource
import shutil
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Annotated, Any

import typer
from filelock import FileLock, Timeout

from gemkiln.backends.choice import target_for
from gemkiln.backends.cuda import gpu
from gemkiln.backends.library import instruction_set, shortcuts
from gemkiln.backends.machine import usable_cores
from gemkiln.bundle.manifest import GENERATED, Target
from gemkiln.cli.choice import DeviceOption, ModelArgument, ThreadsOption, choose_model
from gemkiln.cli.console import JsonOption, progress_bar, say
from gemkiln.diagnostics.timing import (
    TimedAppliance,
    project_replies,
    time_decoding,
    time_prompt,
    time_replies,
)
from gemkiln.errors import GemkilnError
from gemkiln.options import MOST_DRAFTS, Mode
from gemkiln.paths import home
from gemkiln.scheduler.memory.cuda_plan import CudaPlan

PROMPTS = (
    "Count from 1 to 100",
    "Explain how a refrigerator works.",
    "Write a Python function that merges two sorted lists.",
)


def bench(
    model: ModelArgument = None,
    synthetic: Annotated[
        bool,
        typer.Option(
            "--synthetic",
            help="Measure the full-size model at q4 with generated weights. "
            "Takes minutes, and 17 to 20 GB of disk while it runs.",
        ),
    ] = False,
    prompt_tokens: Annotated[int, typer.Option(min=1, help="Roughly how long a prompt.")] = 512,
    steps: Annotated[int, typer.Option(min=1, help="Denoising steps to time.")] = 8,
    mode: Annotated[
        Mode | None,
        typer.Option(help="Default: the model's own, and autoregressive too if it has a drafter."),
    ] = None,
    prompt: Annotated[
        list[str] | None,
        typer.Option("--prompt", "-p", help="One to measure replies on; repeatable."),
    ] = None,
    tokens: Annotated[
        int,
        typer.Option(
            min=2, help="Most tokens of each such reply; in diffusion, a canvas at least."
        ),
    ] = 64,
    draft_tokens: Annotated[int, typer.Option(min=1, max=MOST_DRAFTS, help="Drafts a round.")] = 4,
    device: DeviceOption = "auto",
    threads: ThreadsOption = None,
    as_json: JsonOption = False,
) -> None:
    """Time the prefill, a step by its parts, whole replies, and left-to-right decoding."""
    if synthetic and model is not None:
        raise GemkilnError("--synthetic builds its own model. Give it or MODEL, not both.")
    with (
        _synthetic_bundle(target_for(device))
        if synthetic
        else nullcontext(choose_model(model)) as bundle
    ):
        started = time.perf_counter()
        with TimedAppliance(bundle, device, threads=threads) as appliance:
            figures: dict[str, Any] = {
                "model": appliance.name,
                "device": appliance.device,
                **_hardware(appliance),
                "threads": threads or usable_cores(),
                "load_seconds": round(time.perf_counter() - started, 2),
            }
            say(appliance.device_reason, "dim")
            say("Measuring")
            first = mode or appliance.modes[0]
            figures |= time_prompt(appliance, first, prompt_tokens, steps)
            if first == "diffusion" and appliance.bundle.manifest.source.name == GENERATED:
                figures |= project_replies(figures)
            elif first == "diffusion":
                longest = max(tokens, figures["canvas_length"])
                figures |= time_replies(appliance, prompt or PROMPTS, longest)
            if first == "autoregressive" or (mode is None and (appliance.has_drafter or prompt)):
                figures |= time_decoding(appliance, prompt or PROMPTS, tokens, draft_tokens)
            if appliance.device == "cuda" and (memory := gpu.find_gpu().own_memory()):
                figures["gpu_memory_in_use_gb"] = round((memory.total - memory.available) / 1e9, 2)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    figures["peak_memory_gb"] = round(peak * (1 if sys.platform == "darwin" else 1024) / 1e9, 2)
    if as_json:
        print(json.dumps(figures, indent=1))
        return
    for name, value in figures.items():
        print(f"{name.replace('_', ' '):<28}{value}")


def _hardware(appliance: TimedAppliance) -> dict[str, Any]:
    if not isinstance(plan := appliance.plan, CudaPlan):
        return {"kernels": instruction_set(), "shortcuts": shortcuts()}
    return {
        "gpu": gpu.find_gpu().describe(),
        "kernels": ", ".join(plan.kernels) or "none",
        "cuda_graphs": plan.cuda_graphs,
        "planned_memory_gb": round(plan.total / 1e9, 2),
    }


@contextmanager
def _synthetic_bundle(target: Target) -> Iterator[Path]:
    from gemkiln_export.export import write_bundle
    from gemkiln_export.generated.checkpoint import generated_checkpoint, generated_drafter
    from gemkiln_export.generated.geometry import FULL_SIZE, FULL_SIZE_DRAFTER

    # Under the data folder, because the system's temporary one may be held in memory; and under
    # one name, so that the next run removes what a killed one left.
    folder = home() / "bench"
    lock = FileLock(home() / "bench.lock", blocking=False)
    try:
        lock.acquire()
    except Timeout:
        raise GemkilnError("Another synthetic benchmark is running. Wait for it.") from None
    try:
        shutil.rmtree(folder, ignore_errors=True)
        with progress_bar("Generating weights", in_bytes=True) as update:
            model, drafter = generated_checkpoint(FULL_SIZE), generated_drafter(FULL_SIZE_DRAFTER)
            write_bundle(model, folder / "synthetic", "q4", update, drafter, target)
        yield folder / "synthetic"
    finally:
        shutil.rmtree(folder, ignore_errors=True)
        lock.release()
