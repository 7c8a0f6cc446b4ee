"""`gemkiln verify`"""

import json
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any

import typer

from gemkiln.cli.console import JsonOption, progress_bar, say
from gemkiln.cli.inputs import ImageOption, ModeOption, pictures_of
from gemkiln.errors import GemkilnError
from gemkiln.media.image_files import load_pictures
from gemkiln.store.opening import open_bundle

PACKAGES = {"torch": "PyTorch", "peft": "PEFT for an adapter"}


def verify(
    model: Annotated[str, typer.Argument(help="A bundle folder or a name in the model store.")],
    against: Annotated[
        str, typer.Option(metavar="SOURCE", help="The checkpoint it was made from.")
    ],
    prompt: Annotated[
        str | None, typer.Option("--prompt", "-p", help="Default: a question on a test picture.")
    ] = None,
    image: ImageOption = None,
    canvases: Annotated[int, typer.Option(min=1, help="Most canvases to replay.")] = 2,
    steps: Annotated[int, typer.Option(min=1, help="Most steps of each canvas.")] = 3,
    mode: ModeOption = None,
    tokens: Annotated[int, typer.Option(min=1, help="Most tokens in autoregressive mode.")] = 128,
    seed: int = 0,
    own_routes: Annotated[
        bool,
        typer.Option("--own-routes", help="Let the replays choose their own experts. Noisier."),
    ] = False,
    template: Annotated[Path | None, typer.Option(help="The one named at export, if any.")] = None,
    adapter: Annotated[
        str | None, typer.Option(metavar="SOURCE", help="The LoRA adapter that it has, if any.")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Replay a run through transformers in fp32, and report the error."""
    for package in ("torch", *(["peft"] if adapter is not None else [])):
        if find_spec(package) is None:
            raise GemkilnError(
                f"verify needs {PACKAGES[package]}. Install gemkiln's `reference` extra, or run "
                f"`pip install {package}`."
            )
    pictures = [page for file in pictures_of(image) for page in load_pictures(file, "the picture")]
    say("Checking the bundle's checksums")
    bundle = open_bundle(model, trust_stamps=False)
    from gemkiln_export.reference.sources import matching_adapter, matching_checkpoint

    lora = matching_adapter(bundle, adapter)
    checkpoint = matching_checkpoint(bundle, against, template)
    from gemkiln_export.reference.verification import Trial, compare

    say("Running the bundle")
    run = Trial(prompt, pictures, mode, canvases, steps, tokens, seed).record(bundle)
    report = compare(bundle, run, checkpoint, lora, progress_bar, own_routes=own_routes)
    print(json.dumps(report, indent=1) if as_json else _table(report))
    if report["faults"]:
        raise GemkilnError(
            f"{model} does not match {against}{f' with {adapter}' if adapter else ''}: "
            f"{'; '.join(report['faults'])}. If it was made from that checkpoint, "
            "please report these figures, and use a higher --precision."
        )
    say("Verified.", "green")


def _table(report: dict[str, Any]) -> str:
    def line(name: str, *cells: object) -> str:
        return f"{name:<24}{''.join(f'{cell:>16}' for cell in cells)}".replace("_", " ")

    errors = report["errors"]
    facts = [line(name, value) for name, value in report.items() if isinstance(value, int | str)]
    figures = [
        line(name, *(f"{column[name]:.4g}" for column in errors.values()))
        for name in errors["gemkiln"]
    ]
    return "\n".join([*facts, "", line("against fp32", *errors), *figures])
