"""`gemkiln pull`"""

import os
import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.filesize import decimal

from gemkiln.bundle import contract
from gemkiln.bundle.folder import open_bundle
from gemkiln.bundle.manifest import Precision
from gemkiln.cli.console import progress_bar, say
from gemkiln.cli.export import PRECISION_HELP, Target, TemplateOption, announce, check_target
from gemkiln.errors import BundleError, ExportError
from gemkiln.home import user_path
from gemkiln.runtime.machine import measure_memory
from gemkiln.runtime.memory import MemoryPlan
from gemkiln.store import (
    STARTER,
    default_model,
    discard_unfinished_pull,
    place_for,
    remember,
    unfinished_pull,
)

if TYPE_CHECKING:
    from gemkiln_export.pull.pull import Needs

PUBLISHED = {"diffusiongemma": "google/diffusiongemma-26B-A4B-it"}


def pull(
    source: Annotated[
        str,
        typer.Argument(
            metavar="NAME", help="diffusiongemma, a Hugging Face id, or a checkpoint's folder."
        ),
    ],
    name: Annotated[str | None, typer.Option(help="What to call it in the store.")] = None,
    target: Annotated[Target | None, typer.Option(help="Default: this machine's device.")] = None,
    precision: Annotated[
        Precision | None, typer.Option(help=f"{PRECISION_HELP} Default: q4.")
    ] = None,
    template: TemplateOption = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only state what it needs.")] = False,
) -> None:
    """Download a model, export it, and put it in the store. Run it again to resume."""
    check_target(target)
    if source == STARTER:
        say(f"The starter comes with gemkiln. Try it: gemkiln chat {STARTER}")
        return
    origin, on_disk = _origin(source)
    destination = place_for(name or (source if source in PUBLISHED else Path(origin).name.lower()))
    chosen, for_here = precision or "q4", not (target or precision)
    if destination.exists():
        _check_same(destination, origin, precision, template)
        discard_unfinished_pull(destination)
        return
    from gemkiln_export.pull.pull import Pull

    fits, earlier_default = False, default_model()

    def approve(needs: "Needs") -> None:
        nonlocal fits
        fits = _state(needs, origin, chosen, destination)
        if dry_run:
            raise typer.Exit
        if for_here and not fits:
            raise ExportError(
                "This machine has too little memory to run it. To prepare it for another machine "
                "all the same, add --precision q4."
            )

    try:
        with progress_bar("Pulling", in_bytes=True) as update:
            work = Pull(destination, chosen, template and user_path(template), approve, update)
            manifest = work.from_folder(origin) if on_disk else work.from_hub(origin)
    except KeyboardInterrupt:
        if unfinished_pull(destination).exists():
            say("Stopped. The same command resumes.")
        raise
    discard_unfinished_pull(destination)
    remember(destination if fits else earlier_default)
    announce(destination, manifest, f"gemkiln serve {shlex.quote(destination.name)}")


def _origin(source: str) -> tuple[str, bool]:
    """A hub id or an absolute path, and whether it is the latter."""
    from gemkiln_export.checkpoint.locate import HUB_ID

    if source in PUBLISHED:
        return PUBLISHED[source], False
    if source and os.path.exists(user_path(source)):  # noqa: PTH110  (false if unreadable)
        return str(user_path(source).resolve()), True
    if HUB_ID.fullmatch(source):
        return source, False
    raise ExportError(
        f"There is no model '{source}' to pull. Name {', '.join(PUBLISHED)}, a Hugging Face id, "
        "or a checkpoint's folder."
    )


def _check_same(
    folder: Path, origin: str, precision: Precision | None, template: Path | None
) -> None:
    remedy = f"Remove it with `gemkiln rm {folder.name}`, or give this one another --name."
    try:
        stored = open_bundle(folder).manifest
    except BundleError as error:
        raise ExportError(f"{folder} is in the way, and is not a sound bundle. {remedy}") from error
    described = f"{folder.name} is already stored, from {stored.source.name} at {stored.precision}."
    if stored.source.name != origin or precision not in (None, stored.precision) or template:
        raise ExportError(f"{described} {remedy}")
    say(f"{described} Try it: gemkiln serve {shlex.quote(folder.name)}")


def _state(needs: "Needs", origin: str, precision: Precision, destination: Path) -> bool:
    """Says what is needed, and returns whether this machine could run the result."""
    from gemkiln_export.disk import free_space

    least = MemoryPlan(needs.model, needs.bundle, contract.cache_element(precision)).total
    memory = measure_memory().total
    say(f"{origin} becomes '{destination.name}', at {precision} for the CPU.")
    say(f"  Download  {decimal(needs.download) if needs.download else 'nothing'}")
    say(
        f"  Disk      up to {decimal(needs.disk)} more while working, of "
        f"{decimal(free_space(destination))} free; the bundle takes {decimal(needs.bundle)}"
    )
    say(f"  Memory    {decimal(least)} or more to run it, of {decimal(memory)} here")
    return least <= memory
