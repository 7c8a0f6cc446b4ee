"""`gemkiln pull`"""

import os
import shlex
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.filesize import decimal

from gemkiln.backends.choice import NAMES, usual_target
from gemkiln.bundle.folder import Bundle
from gemkiln.bundle.manifest import Manifest, Precision, Target
from gemkiln.bundle.model import Model
from gemkiln.cli.console import progress_bar, say
from gemkiln.cli.export import (
    DrafterOption,
    PrecisionOption,
    TemplateOption,
    announce,
)
from gemkiln.errors import BundleError, ExportError
from gemkiln.paths import user_path
from gemkiln.scheduler.memory.fitting import least_plan, room_for
from gemkiln.store.last_used import default_model, remember
from gemkiln.store.names import STARTER, discard_unfinished_pull, place_for, unfinished_pull
from gemkiln.store.opening import open_bundle

if TYPE_CHECKING:
    from gemkiln_export.pull.drafter import DrafterPull
    from gemkiln_export.pull.pull import Needs

PUBLISHED = {
    "diffusiongemma": "google/diffusiongemma-26B-A4B-it",
    "gemma4": "google/gemma-4-26B-A4B-it",
}
PUBLISHED_DRAFTER = "google/gemma-4-26B-A4B-it-assistant"


def pull(
    source: Annotated[
        str,
        typer.Argument(
            metavar="NAME",
            help="diffusiongemma, gemma4, a Hugging Face id, or a checkpoint's folder.",
        ),
    ],
    name: Annotated[str | None, typer.Option(help="What to call it in the store.")] = None,
    target: Annotated[Target | None, typer.Option(help="Default: this machine's device.")] = None,
    precision: PrecisionOption = None,
    template: TemplateOption = None,
    drafter: DrafterOption = None,
    no_drafter: Annotated[
        bool, typer.Option("--no-drafter", help="Leave out the one that Google's models get.")
    ] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only state what it needs.")] = False,
) -> None:
    """Download a model, export it, and put it in the store. Run it again to resume."""
    if source == STARTER:
        say(f"The starter comes with gemkiln. Try it: gemkiln chat {STARTER}")
        return
    if no_drafter and drafter is not None:
        raise ExportError("--drafter and --no-drafter contradict each other. Give one.")
    origin, on_disk = _origin(source)
    destination = place_for(name or (source if source in PUBLISHED else Path(origin).name.lower()))
    extra = _Drafter(drafter, usual=origin in PUBLISHED.values() and not no_drafter)
    try:
        if destination.exists():
            stored = _check_same(destination, origin, precision, target, template)
            if extra.is_missing_from(stored.manifest):
                extra.prepare(stored.model, stored.manifest.precision, stored.manifest.target)
            if dry_run:
                return
            manifest = None
        else:
            manifest = _pull_target(
                origin,
                on_disk,
                destination,
                precision,
                target or usual_target(),
                template,
                extra,
                for_here=not (target or precision),
                dry_run=dry_run,
            )
        manifest = extra.add_to(destination) or manifest
    except KeyboardInterrupt:
        if unfinished_pull(destination).exists():
            say("Stopped. The same command resumes.")
        raise
    discard_unfinished_pull(destination)
    if manifest:
        announce(destination, manifest, f"gemkiln serve {shlex.quote(destination.name)}")


class _Drafter:
    """A model is worth having without its `usual` drafter, so that one's absence only warns."""

    def __init__(self, named: str | None, *, usual: bool) -> None:
        self._optional = named is None
        self._origin = (PUBLISHED_DRAFTER, False) if usual else None
        if named is not None:
            self._origin = _origin(named)
        self._work: DrafterPull | None = None

    def is_missing_from(self, manifest: Manifest) -> bool:
        if not (manifest.drafter and self._origin):
            return bool(self._origin)
        return not self._optional and manifest.drafter.source.name != self._origin[0]

    def prepare(self, model: Model, precision: Precision, target: Target) -> None:
        if not self._origin:
            return
        from gemkiln_export.pull.drafter import DrafterPull

        name, on_disk = self._origin
        try:
            work = DrafterPull(name, on_disk=on_disk)
            size = work.size_for(model.text, precision, target)
        except ExportError as error:
            reason = str(error).rstrip(".")
            if not self._optional:
                raise ExportError(f"The drafter {name} cannot be used: {reason}.") from error
            say(f"Going on without the drafter: {reason}. A later pull adds it.", "yellow")
            return
        self._work = work
        download = decimal(work.download_size) if work.download_size else "nothing"
        say(f"  Drafter   {name}: {download} to download, and {decimal(size)} more in the bundle")

    def add_to(self, bundle: Path) -> Manifest | None:
        if not self._work:
            return None
        try:
            with progress_bar("Pulling the drafter", in_bytes=True) as update:
                return self._work.add_to(bundle, update)
        except ExportError as error:
            message = f"{error} {bundle.name} is stored, and runs without the drafter."
            if not self._optional:
                raise ExportError(message) from error
            say(message, "yellow")
            raise typer.Exit from None  # and what has come of it stays, to be resumed


def _pull_target(
    origin: str,
    on_disk: bool,
    destination: Path,
    precision: Precision | None,
    target: Target,
    template: Path | None,
    drafter: _Drafter,
    *,
    for_here: bool,
    dry_run: bool,
) -> Manifest:
    from gemkiln_export.pull.pull import Pull

    chosen, fits, earlier_default = precision or "q4", False, default_model()

    def approve(needs: "Needs") -> None:
        nonlocal fits
        fits = _state(needs, origin, chosen, target, destination)
        if for_here and not (fits or dry_run):
            raise ExportError(
                "This machine has too little memory to run it. To prepare it for another machine "
                "all the same, add --precision q4."
            )
        drafter.prepare(needs.model, chosen, target)
        if dry_run:
            raise typer.Exit

    with progress_bar("Pulling", in_bytes=True) as update:
        work = Pull(destination, chosen, template and user_path(template), approve, update, target)
        manifest = work.from_folder(origin) if on_disk else work.from_hub(origin)
    remember(destination if fits else earlier_default)
    return manifest


def _origin(source: str) -> tuple[str, bool]:
    """A hub id or an absolute path, and whether it is the latter."""
    from gemkiln_export.hub.locate import HUB_ID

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
    folder: Path,
    origin: str,
    precision: Precision | None,
    target: Target | None,
    template: Path | None,
) -> Bundle:
    remedy = f"Remove it with `gemkiln rm {folder.name}`, or give this one another --name."
    try:
        bundle = open_bundle(folder, with_drafter=False)
    except BundleError as error:
        raise ExportError(f"{folder} is in the way, and is not a sound bundle. {remedy}") from error
    stored = bundle.manifest
    described = f"{folder.name} is already stored, from {stored.source.name} at {stored.precision}."
    if target not in (None, stored.target):
        raise ExportError(f"{described} It is for {NAMES[stored.target]}. {remedy}")
    if stored.source.name != origin or precision not in (None, stored.precision) or template:
        raise ExportError(f"{described} {remedy}")
    say(f"{described} Try it: gemkiln serve {shlex.quote(folder.name)}")
    with suppress(BundleError):  # a damaged drafter counts as none, and so is fetched again
        return open_bundle(folder)
    return bundle


def _state(
    needs: "Needs", origin: str, precision: Precision, target: Target, destination: Path
) -> bool:
    """Says what is needed, and returns whether this machine could run the result."""
    from gemkiln_export.disk import free_space

    plan, memory = room_for(least_plan(needs.model, needs.bundle, precision, target))
    say(f"{origin} becomes '{destination.name}', at {precision} for {NAMES[target]}.")
    say(f"  Download  {decimal(needs.download) if needs.download else 'nothing'}")
    say(
        f"  Disk      up to {decimal(needs.disk)} more while working, of "
        f"{decimal(free_space(destination))} free; the bundle takes {decimal(needs.bundle)}"
    )
    here = f"of {decimal(memory.total)} here" if memory else "and no GPU can be used here"
    say(f"  Memory    {decimal(plan.total)} or more to run it, {here}")
    return memory is not None and plan.total <= memory.total
