"""`gemkiln bench`"""

import json
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Annotated

import typer

from gemkiln.backends.choice import target_for
from gemkiln.cli.bench_drafters import compare_drafters, print_comparison
from gemkiln.cli.choice import DeviceOption, ModelArgument, ThreadsOption, choose_model
from gemkiln.cli.console import JsonOption, progress_bar, say
from gemkiln.diagnostics.bench import PROMPTS, Workload, measure
from gemkiln.errors import GemkilnError
from gemkiln.options import MOST_DRAFTS, Mode

USUAL_DRAFTS = 4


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
    draft_tokens: Annotated[
        int | None,
        typer.Option(
            min=1,
            max=MOST_DRAFTS,
            help="Drafts a round. Default: 4; with --drafter, those that pay.",
        ),
    ] = None,
    drafter: Annotated[
        list[str] | None,
        typer.Option(metavar="SOURCE", help="Only compare it with the model's own; repeatable."),
    ] = None,
    device: DeviceOption = "auto",
    threads: ThreadsOption = None,
    as_json: JsonOption = False,
) -> None:
    """Time the prefill, a step by its parts, whole replies, and left-to-right decoding."""
    if synthetic and model is not None:
        raise GemkilnError("--synthetic builds its own model. Give it or MODEL, not both.")
    if drafter and (synthetic or mode == "diffusion"):
        raise GemkilnError(
            "--drafter measures a stored model, left to right. Leave out --synthetic and --mode."
        )
    if drafter:
        prompts = prompt or PROMPTS
        rows = compare_drafters(
            choose_model(model),
            drafter,
            prompts,
            tokens=tokens,
            drafts=draft_tokens,
            device=device,
            threads=threads,
        )
        print_comparison(rows, as_json=as_json)
        return
    work = Workload(
        mode=mode,
        prompt_tokens=prompt_tokens,
        steps=steps,
        prompts=prompt or (),
        tokens=tokens,
        draft_tokens=draft_tokens or USUAL_DRAFTS,
    )
    with _synthetic_bundle(device) if synthetic else nullcontext(choose_model(model)) as bundle:
        figures = measure(bundle, device, threads, work, _announce)
    if as_json:
        print(json.dumps(figures, indent=1))
        return
    for name, value in figures.items():
        print(f"{name.replace('_', ' '):<28}{value}")


def _announce(device_reason: str) -> None:
    say(device_reason, "dim")
    say("Measuring")


def _synthetic_bundle(device: str) -> AbstractContextManager[Path]:
    from gemkiln_export.synthetic import synthetic_bundle

    return synthetic_bundle(target_for(device), progress_bar("Generating weights", in_bytes=True))
