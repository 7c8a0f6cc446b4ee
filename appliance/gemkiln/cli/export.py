"""`gemkiln export`"""

import os
import shlex
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Annotated

import typer
from rich.filesize import decimal

from gemkiln.bundle.manifest import MANIFEST_FILE, Manifest, Precision, Target, read_manifest
from gemkiln.cli.console import progress_bar, say
from gemkiln.errors import BundleError, ExportError
from gemkiln.paths import user_path
from gemkiln.store.names import STARTER, find_model


def _with_warning(precision: Precision | None) -> Precision | None:
    if precision == "q4-small":
        say(
            "q4-small is meant for left-to-right decoding. Attention in 4 bits is reported to "
            "double DiffusionGemma's denoising steps, so choose q4 for diffusion.",
            "yellow",
        )
    return precision


PrecisionOption = Annotated[
    Precision | None,
    typer.Option(
        help="q4 (the default): int4 experts. q4-small: int4 attention and dense MLPs too, for "
        "left-to-right use on a CPU. q8: int8. full: unquantised.",
        callback=_with_warning,
    ),
]
TemplateOption = Annotated[
    Path | None, typer.Option(help="A chat template to use in place of the checkpoint's.")
]
DrafterOption = Annotated[
    str | None,
    typer.Option(metavar="SOURCE", help="A Gemma 4 assistant, to speed up autoregressive mode."),
]


def export(
    source: Annotated[
        str,
        typer.Argument(
            help="A checkpoint's folder or Hugging Face id; or a bundle, for --drafter."
        ),
    ],
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="The folder to create.")
    ] = None,
    target: Annotated[
        Target | None, typer.Option(help="Where it will run: cpu (the default) or cuda.")
    ] = None,
    precision: PrecisionOption = None,
    template: TemplateOption = None,
    drafter: DrafterOption = None,
) -> None:
    """Turn a DiffusionGemma or Gemma 4 checkpoint into a bundle, or add a drafter to a bundle."""
    output = output and user_path(output)
    if drafter is not None and (bundle := _bundle_at(source, must_exist=output is None)):
        other_target = target not in (None, read_manifest(bundle).target)
        if (
            precision
            or template
            or other_target
            or (output and output.resolve() != bundle.resolve())
        ):
            raise ExportError(
                f"{source} is a bundle, and gets its drafter where it is, at its own precision "
                "and for its own target. Leave out -o, --precision, --target and --template."
            )
        _add_drafter(bundle, drafter)
        return
    if output is None:
        raise typer.BadParameter("Name the folder to create.", param_hint="'--output' / '-o'")
    if drafter is not None and (output / MANIFEST_FILE).exists():
        raise ExportError(
            f"{output} already exists. To add the drafter to it, run: "
            f"{shlex.join(['gemkiln', 'export', str(output), '--drafter', drafter])}"
        )
    from gemkiln_export import export as exporter

    with progress_bar("Exporting", in_bytes=True) as update:
        manifest = exporter.export(
            source,
            output,
            precision or "q4",
            update,
            template and user_path(template),
            drafter,
            target or "cpu",
        )
    announce(output, manifest, f"gemkiln chat {shlex.quote(str(output))}")


def _bundle_at(source: str, *, must_exist: bool) -> Path | None:
    if os.path.exists(user_path(source) / "config.json"):  # noqa: PTH110  (false if unreadable)
        return None  # a checkpoint, even if a stored model has its name
    if source == STARTER:
        raise ExportError("The starter has its own drafter. Name another bundle.")
    with nullcontext() if must_exist and "/" not in source else suppress(BundleError, OSError):
        if ((folder := find_model(source)) / MANIFEST_FILE).exists():
            return folder
    return None


def _add_drafter(bundle: Path, source: str) -> None:
    from gemkiln_export.add_drafter import add_drafter, find_drafter

    with progress_bar("Exporting the drafter", in_bytes=True) as update:
        manifest = add_drafter(bundle, find_drafter(source), update)
    announce(bundle, manifest, f"gemkiln chat {shlex.quote(str(bundle))} --mode autoregressive")


def announce(folder: Path, manifest: Manifest, command: str) -> None:
    facts = f"{manifest.precision}, {decimal(manifest.size)}"
    facts += ", for CUDA" if manifest.target == "cuda" else ""
    facts += ", with a drafter" if manifest.drafter else ""
    say(f"Wrote {folder} ({facts}).", try_it=command)
