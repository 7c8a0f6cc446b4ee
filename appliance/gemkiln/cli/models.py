"""The arguments that choose a model, and the one that runs when none is named."""

from pathlib import Path
from typing import Annotated

import typer

from gemkiln.bundle.manifest import FORMAT_VERSION
from gemkiln.cli.console import say
from gemkiln.home import home, store, stored_models

ModelArgument = Annotated[
    str | None,
    typer.Argument(
        metavar="[MODEL]",
        help="A bundle folder or a name in the model store. Default: the newest stored model.",
        show_default=False,
    ),
]
DeviceOption = Annotated[str, typer.Option(help="auto, cpu or cuda.")]
ContextOption = Annotated[
    int | None, typer.Option(min=1, help="Most tokens of prompt plus reply. Default: 32768.")
]
ThreadsOption = Annotated[int | None, typer.Option(min=1, help="Default: one for each core.")]


def choose_model(model: str | None) -> tuple[str | Path, str]:
    """The bundle to open, and a notice about it if one is due."""
    if model is not None:
        return model, ""
    if stored := stored_models():
        return stored[0], ""
    notice = (
        "No model is installed, so this is a tiny untrained one that writes noise. "
        "To get DiffusionGemma, run: gemkiln export google/diffusiongemma-26B-A4B-it "
        f"-o '{store() / 'diffusiongemma'}'"
    )
    say(notice, "yellow")
    return _untrained(), notice


def _untrained() -> Path:
    from gemkiln_export.export import write_bundle
    from gemkiln_export.generated.checkpoint import generated_checkpoint
    from gemkiln_export.generated.geometry import TINY

    folder = home() / f"generated-{FORMAT_VERSION}" / "untrained"
    if not folder.exists():
        write_bundle(generated_checkpoint(TINY), folder, "q4")
    return folder
