"""`gemkiln pull`"""

import shlex
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Annotated

import typer
from rich.filesize import decimal

from gemkiln.backends.choice import NAMES
from gemkiln.bundle.manifest import Manifest, Target
from gemkiln.cli.console import Update, progress_bar, say
from gemkiln.cli.export import (
    AdapterOption,
    DrafterOption,
    PrecisionOption,
    TemplateOption,
    announce,
)
from gemkiln.paths import user_path
from gemkiln.store import reports
from gemkiln.store.names import STARTER
from gemkiln_export.hub.drafters import CHOICES
from gemkiln_export.hub.names import PUBLISHED
from gemkiln_export.pull.order import Estimate, ExtraEstimate, Order


def pull(
    source: Annotated[
        str,
        typer.Argument(
            metavar="NAME",
            help="diffusiongemma, gemma4, or the Hugging Face id or folder of a model or adapter.",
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
    adapter: AdapterOption = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only state what it needs.")] = False,
) -> None:
    """Download a model, export it, and put it in the store. Run it again to resume."""
    if source == STARTER:
        say("The starter comes with gemkiln.", try_it=f"gemkiln chat {STARTER}")
        return
    from gemkiln_export.pull.storing import store_model

    order = Order(
        source=source,
        name=name,
        target=target,
        precision=precision,
        template=template and user_path(template),
        drafter=drafter,
        no_drafter=no_drafter,
        adapter=adapter,
        dry_run=dry_run,
    )
    outcome = store_model(order, _Printer())
    if drafter is None and not no_drafter:
        _list_drafters(PUBLISHED.get(source, source), outcome.destination.name)
    if outcome.written:
        announce(outcome.destination, outcome.written, _serve(outcome.destination))
    if not dry_run:
        reports.send(reports.Stored(name=outcome.destination.name))
    if outcome.unfinished:
        raise typer.Exit  # with status 0, since the model runs; a kit's builder catches it


class _Printer:
    def already_stored(self, folder: Path, manifest: Manifest) -> None:
        source = f"{manifest.source.name} at {manifest.precision}"
        source += f", with the adapter {manifest.adapter.source.name}" if manifest.adapter else ""
        say(f"{folder.name} is already stored, from {source}.", try_it=_serve(folder))

    def sharing(self, base: Path, destination: Path) -> None:
        say(f"'{destination.name}' shares the files of the stored model '{base.name}'.")

    def estimated(self, estimate: Estimate) -> None:
        form = f"at {estimate.precision} for {NAMES[estimate.target]}"
        say(f"{estimate.source} becomes '{estimate.destination.name}', {form}.")
        say(f"  Download  {_amount(estimate.download)}")
        say(
            f"  Disk      up to {decimal(estimate.disk)} more while working, of "
            f"{decimal(estimate.disk_free)} free; the bundle takes {decimal(estimate.bundle)}"
        )
        memory = estimate.memory_here
        here = "and no GPU can be used here" if memory is None else f"of {decimal(memory)} here"
        say(f"  Memory    {decimal(estimate.memory)} or more to run it, {here}")

    def estimated_extra(self, estimate: ExtraEstimate) -> None:
        say(
            f"  {estimate.kind.title()}   {estimate.source}: {_amount(estimate.download)} to "
            f"download, and {decimal(estimate.bundle)} more in the bundle"
        )

    def progress(self, label: str) -> AbstractContextManager[Update]:
        return progress_bar(label, in_bytes=True)

    def stopped(self) -> None:
        say("Stopped. The same command resumes.")


def _list_drafters(source: str, name: str) -> None:
    if not (choices := CHOICES.get(source)):
        return
    say("A drafter changes the speed, and never a reply. These are published for this model:")
    for drafter, note in choices.items():
        say(f"  {drafter}: {note}")
    name = shlex.quote(name)
    say(f"To compare on your prompts: gemkiln bench {name} --drafter SOURCE -p PROMPT")
    say(f"To change: gemkiln export {name} --drafter SOURCE")


def _amount(size: int) -> str:
    return decimal(size) if size else "nothing"


def _serve(folder: Path) -> str:
    return f"gemkiln serve {shlex.quote(folder.name)}"
