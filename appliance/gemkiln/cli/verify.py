"""`gemkiln verify`"""

import json
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any

import typer
from PIL import Image

from gemkiln.bundle.folder import Bundle
from gemkiln.bundle.manifest import TEMPLATE_FILE, TOKENIZER_FILE
from gemkiln.cli.console import JsonOption, progress_bar, say
from gemkiln.cli.inputs import ImageOption, ModeOption, pictures_of
from gemkiln.diagnostics.recording import Recorder, Recording
from gemkiln.errors import GemkilnError
from gemkiln.store.opening import open_bundle

PROMPT = "Write a long story about a lighthouse."
PICTURE_PROMPT = "Describe this picture in detail, and then write a long story about it."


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
    as_json: JsonOption = False,
) -> None:
    """Replay a run through transformers in fp32, and report the error."""
    if find_spec("torch") is None:
        raise GemkilnError(
            "verify needs PyTorch. Install gemkiln's `reference` extra, or run `pip install torch`."
        )
    pictures = pictures_of(image)
    say("Checking the bundle's checksums")
    bundle = open_bundle(model, trust_stamps=False)
    checkpoint = _matching_checkpoint(bundle, against, template)
    if prompt is None and not pictures and bundle.model.vision:
        pictures = [_test_picture()]
    say("Running the bundle")
    with Recorder(bundle.folder, slots=1) as recorder:
        length: dict[str, Any] = {"mode": mode, "max_tokens": tokens}
        if mode != "autoregressive" and (denoising := bundle.model.denoising):
            length = {"max_tokens": canvases * denoising.canvas_length, "max_steps": steps}
        run = recorder.record(
            prompt or (PICTURE_PROMPT if pictures else PROMPT),
            pictures,
            image_tokens=70,
            seed=seed,
            **length,
        )
    report = _compare(bundle, checkpoint, run, own_routes)
    print(json.dumps(report, indent=1) if as_json else _table(report))
    if report["faults"]:
        raise GemkilnError(
            f"{model} does not match {against}: {'; '.join(report['faults'])}. If it was made "
            "from that checkpoint, please report these figures, and use a higher --precision."
        )
    say("Verified.", "green")


def _test_picture() -> Image.Image:
    gradient = Image.linear_gradient("L")
    fractal = Image.effect_mandelbrot(gradient.size, (-2, -1.25, 0.5, 1.25), 40)
    return Image.merge("RGB", (fractal, gradient, Image.radial_gradient("L"))).resize((320, 240))


def _matching_checkpoint(bundle: Bundle, source: str, template: Path | None) -> Path:
    from gemkiln_export.hub.locate import locate
    from gemkiln_export.reading import read_checkpoint

    folder, origin = locate(source)
    checkpoint = read_checkpoint(folder, origin, template=template)
    for part in ("text", "vision"):
        ours, theirs = getattr(bundle.model, part), getattr(checkpoint.model, part)
        ours, theirs = dict(ours or ()), dict(theirs or ())
        if differing := [name for name in ours | theirs if ours.get(name) != theirs.get(name)]:
            raise GemkilnError(
                f"{source} is another model: its {part} settings differ in {', '.join(differing)}. "
                f"This bundle was made from {bundle.manifest.source.name}."
            )
    # The replay takes the bundle's prompt ids, so it would not notice these.
    for name, content in (
        (TOKENIZER_FILE, checkpoint.tokenizer),
        (TEMPLATE_FILE, checkpoint.template.encode()),
    ):
        if (bundle.folder / name).read_bytes() != content:
            raise GemkilnError(
                f"{source} has another {name} than the bundle. Export it again, "
                "or name the --template that it was exported with."
            )
    return folder


def _compare(bundle: Bundle, checkpoint: Path, run: Recording, own_routes: bool) -> dict[str, Any]:
    import torch

    from gemkiln_export.reference import verdict
    from gemkiln_export.reference.replay import recorded_outputs, replay
    from gemkiln_export.reference.rounding import experts_rounded, plainly_rounded
    from gemkiln_export.reference.streamed import streamed_model

    precision, target = bundle.manifest.precision, bundle.manifest.target
    exact = precision == "full" and target == "cpu"
    follow = not (exact or own_routes)
    with progress_bar("Replaying in fp32") as update, streamed_model(checkpoint) as model:
        reference = replay(model, run, update, follow_routes=follow)
    ours = verdict.distance(recorded_outputs(run), reference)
    errors = {"gemkiln": ours.summary()}
    dense = not bundle.model.text.experts
    if exact:
        faults = verdict.faults_at_full(ours)
    else:
        rounded = (
            streamed_model(checkpoint, partial(experts_rounded, precision), torch.bfloat16)
            if target == "cuda"
            else streamed_model(checkpoint, partial(plainly_rounded, precision, dense=dense))
        )
        with progress_bar("Replaying with plainly rounded weights") as update, rounded as model:
            yardstick = verdict.distance(
                replay(model, run, update, follow_routes=follow), reference
            )
        errors["plain_rounding"] = yardstick.summary()
        faults = verdict.faults_when_quantised(ours, yardstick, precision, target)
    length = {"canvases": run.steps[-1].canvas_index + 1, "steps": len(run.steps)}
    return {
        "precision": precision,
        "target": target,
        "prompt_tokens": len(run.prompt_ids),
        **({"tokens": len(run.steps[0].canvas)} if run.left_to_right else length),
        "routes_followed": "all" if follow else f"{reference.ties_followed} ties",
        "errors": errors,
        "faults": faults,
    }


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
