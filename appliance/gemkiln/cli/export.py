"""`gemkiln export`"""

import shlex
from pathlib import Path
from typing import Annotated

import typer
from rich.filesize import decimal

from gemkiln.bundle.manifest import Manifest, Precision, Target
from gemkiln.cli.console import progress_bar, say
from gemkiln.paths import user_path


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
    typer.Option(
        metavar="SOURCE",
        help="A DFlash, a DSpark or a Gemma 4 assistant, to speed up autoregressive mode.",
    ),
]
AdapterOption = Annotated[
    str | None,
    typer.Option(metavar="SOURCE", help="A LoRA adapter that PEFT saved: a folder or a hub id."),
]


def export(
    source: Annotated[
        str,
        typer.Argument(help="A checkpoint's folder or Hugging Face id; or a bundle to add to."),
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
    no_drafter: Annotated[
        bool, typer.Option("--no-drafter", help="Take a bundle's drafter off.")
    ] = False,
    adapter: AdapterOption = None,
    no_adapter: Annotated[
        bool, typer.Option("--no-adapter", help="Take a bundle's adapter off.")
    ] = False,
) -> None:
    """Turn a checkpoint into a bundle, or give a bundle a drafter or a LoRA adapter."""
    from gemkiln_export.amend import Amendment

    output, template = output and user_path(output), template and user_path(template)
    amendment = Amendment(drafter, adapter, no_adapter, output, no_drafter)
    if bundle := amendment.find_bundle(source):
        amendment.check_options(bundle, precision, target, template)
        with progress_bar("Exporting", in_bytes=True) as update:
            manifest = amendment.apply(bundle, update)
        command = f"gemkiln chat {shlex.quote(str(output or bundle))}"
        announce(output or bundle, manifest, command + " --mode autoregressive" * bool(drafter))
        return
    if output is None:
        raise typer.BadParameter("Name the folder to create.", param_hint="'--output' / '-o'")
    from gemkiln_export import export as exporter

    with progress_bar("Exporting", in_bytes=True) as update:
        manifest = exporter.export(
            source, output, precision or "q4", update, template, drafter, target or "cpu", adapter
        )
    announce(output, manifest, f"gemkiln chat {shlex.quote(str(output))}")


def announce(folder: Path, manifest: Manifest, command: str) -> None:
    facts = f"{manifest.precision}, {decimal(manifest.size)}"
    facts += ", for CUDA" if manifest.target == "cuda" else ""
    facts += ", with a drafter" if manifest.drafter else ""
    facts += ", with an adapter" if manifest.adapter else ""
    say(f"Wrote {folder} ({facts}).", try_it=command)
