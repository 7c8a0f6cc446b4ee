"""`gemkiln export`"""

import shlex
from pathlib import Path
from typing import Annotated, Literal

import typer
from rich.filesize import decimal

from gemkiln.bundle.manifest import Manifest, Precision
from gemkiln.cli.console import progress_bar, say
from gemkiln.errors import ExportError
from gemkiln.home import user_path

Target = Literal["cpu", "cuda"]
PRECISION_HELP = "q4: int4 experts. q8: int8. full: unquantised."
TemplateOption = Annotated[
    Path | None, typer.Option(help="A chat template to use in place of the checkpoint's.")
]


def export(
    source: Annotated[str, typer.Argument(help="A checkpoint's folder or Hugging Face id.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="The folder to create.")],
    target: Annotated[Target, typer.Option(help="Where it will run.")] = "cpu",
    precision: Annotated[Precision, typer.Option(help=PRECISION_HELP)] = "q4",
    template: TemplateOption = None,
    drafter: Annotated[str | None, typer.Option(hidden=True)] = None,
) -> None:
    """Turn a DiffusionGemma checkpoint into a bundle."""
    check_target(target)
    if drafter is not None:
        raise ExportError("This version of gemkiln cannot export a drafter. Leave --drafter out.")
    from gemkiln_export import export as exporter

    output = user_path(output)
    with progress_bar("Exporting", in_bytes=True) as update:
        manifest = exporter.export(
            source, output, precision, update, template and user_path(template)
        )
    announce(output, manifest, f"gemkiln chat {shlex.quote(str(output))}")


def check_target(target: Target | None) -> None:
    if target == "cuda":
        raise ExportError("This version of gemkiln exports for the CPU only. Use --target cpu.")


def announce(folder: Path, manifest: Manifest, command: str) -> None:
    say(f"Wrote {folder} ({manifest.precision}, {decimal(manifest.size)}). Try it: {command}")
