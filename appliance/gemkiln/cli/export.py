"""`gemkiln export`"""

import shlex
from pathlib import Path
from typing import Annotated, Literal

import typer
from rich.filesize import decimal

from gemkiln.bundle.manifest import Precision
from gemkiln.cli.console import progress_bar, say
from gemkiln.errors import ExportError
from gemkiln.home import user_path


def export(
    source: Annotated[str, typer.Argument(help="A checkpoint's folder or Hugging Face id.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="The folder to create.")],
    target: Annotated[Literal["cpu", "cuda"], typer.Option(help="Where it will run.")] = "cpu",
    precision: Annotated[
        Precision, typer.Option(help="q4: int4 experts. q8: int8. full: unquantised.")
    ] = "q4",
    drafter: Annotated[str | None, typer.Option(hidden=True)] = None,
) -> None:
    """Turn a DiffusionGemma checkpoint into a bundle."""
    if target != "cpu":
        raise ExportError("This version of gemkiln exports for the CPU only. Use --target cpu.")
    if drafter is not None:
        raise ExportError("This version of gemkiln cannot export a drafter. Leave --drafter out.")
    from gemkiln_export import export as exporter

    output = user_path(output)
    with progress_bar("Exporting", in_bytes=True) as update:
        manifest = exporter.export(source, output, precision, update)
    size = decimal(sum(file.size for file in manifest.files.values()))
    say(f"Wrote {output} ({precision}, {size}). Try it: gemkiln chat {shlex.quote(str(output))}")
