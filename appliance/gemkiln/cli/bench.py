"""`gemkiln bench`"""

import json
import resource
import shutil
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer
from filelock import FileLock, Timeout

from gemkiln.appliance import Appliance
from gemkiln.cli.choice import DeviceOption, ModelArgument, ThreadsOption, choose_model
from gemkiln.cli.console import JsonOption, progress_bar, say
from gemkiln.errors import GemkilnError
from gemkiln.events import Reply, Step
from gemkiln.home import home
from gemkiln.runtime.sessions import default_threads, instruction_set

WARM_UP_TOKENS = 512


def bench(
    model: ModelArgument = None,
    synthetic: Annotated[
        bool,
        typer.Option(
            "--synthetic",
            help="Measure the full-size model at q4 with generated weights. "
            "Takes minutes, and 17 GB of disk while it runs.",
        ),
    ] = False,
    prompt_tokens: Annotated[int, typer.Option(min=1, help="Roughly how long a prompt.")] = 512,
    steps: Annotated[int, typer.Option(min=1, help="Denoising steps to time.")] = 8,
    device: DeviceOption = "auto",
    threads: ThreadsOption = None,
    as_json: JsonOption = False,
) -> None:
    """Time the prefill and the denoising of one canvas."""
    if synthetic and model is not None:
        raise GemkilnError("--synthetic builds its own model. Give it or MODEL, not both.")
    if synthetic:
        with _synthetic_bundle() as bundle:
            figures = measure(bundle, device, threads, prompt_tokens, steps)
    else:
        figures = measure(choose_model(model), device, threads, prompt_tokens, steps)
    if as_json:
        print(json.dumps(figures, indent=1))
        return
    for name, value in figures.items():
        print(f"{name.replace('_', ' '):<28}{value}")


def measure(
    bundle: str | Path, device: str, threads: int | None, prompt_tokens: int, steps: int
) -> dict[str, Any]:
    started = time.perf_counter()
    with Appliance(bundle, device, threads=threads) as appliance:
        load_seconds = time.perf_counter() - started
        # A digit is one token in every tokenizer that these models use. The first differs, or
        # the warm-up would leave the prompt in the cache.
        digits = "".join(map(str, np.random.default_rng(0).integers(10, size=prompt_tokens - 1)))
        options: dict[str, Any] = {"seed": 0, "max_tokens": 1, "confidence_threshold": 0}
        say("Warming up")
        appliance.chat(f"0{digits}"[:WARM_UP_TOKENS], max_steps=2, **options)
        say("Measuring")
        *events, reply = appliance.stream(f"1{digits}", max_steps=steps, **options)
    assert isinstance(reply, Reply)
    stats = reply.stats
    encoded = stats.prompt_tokens - stats.cached_tokens
    denoising = stats.seconds - stats.queue_seconds - stats.prefill_seconds
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return {
        "model": appliance.name,
        "kernels": instruction_set(),
        "threads": threads or default_threads(),
        "load_seconds": round(load_seconds, 2),
        "prompt_tokens": stats.prompt_tokens,
        "prefill_tokens_per_second": round(encoded / stats.prefill_seconds, 1),
        "canvas_length": next(len(event.canvas) for event in events if isinstance(event, Step)),
        "steps": stats.steps,
        "step_seconds": round(denoising / stats.steps, 6),
        "peak_memory_gb": round(peak * (1 if sys.platform == "darwin" else 1024) / 1e9, 2),
    }


@contextmanager
def _synthetic_bundle() -> Iterator[Path]:
    from gemkiln_export.export import write_bundle
    from gemkiln_export.generated.checkpoint import generated_checkpoint
    from gemkiln_export.generated.geometry import FULL_SIZE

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
            write_bundle(generated_checkpoint(FULL_SIZE), folder / "synthetic", "q4", update)
        yield folder / "synthetic"
    finally:
        shutil.rmtree(folder, ignore_errors=True)
        lock.release()
