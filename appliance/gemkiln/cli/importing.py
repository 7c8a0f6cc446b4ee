"""`gemkiln import`"""

import os
import shlex
from pathlib import Path
from typing import Annotated

import typer

from gemkiln.bundle.manifest import MANIFEST_FILE
from gemkiln.cli.console import progress_bar
from gemkiln.cli.export import announce
from gemkiln.cli.pull import pull
from gemkiln.errors import ExportError
from gemkiln.paths import user_path
from gemkiln.store import reports
from gemkiln.store.names import place_for


def import_model(
    folder: Annotated[Path, typer.Argument(help="A bundle's folder, or a checkpoint's.")],
    name: Annotated[str | None, typer.Option(help="What to call it in the store.")] = None,
) -> None:
    """Put a model from a disk into the store: copy a bundle, or export a checkpoint."""
    from gemkiln_export.copying import copy_bundle

    source = user_path(folder).resolve()
    if not os.path.isdir(source):  # noqa: PTH112  (false if unreadable)
        raise ExportError(f"{folder} is not a folder on this machine. Check the path.")
    if not (source / MANIFEST_FILE).exists():
        pull(str(source), name)
        return
    destination = place_for(name or source.name)
    with progress_bar("Copying", in_bytes=True) as update:
        manifest = copy_bundle(source, destination, update)
    announce(destination, manifest, f"gemkiln serve {shlex.quote(destination.name)}")
    reports.send(reports.Stored(name=destination.name))
