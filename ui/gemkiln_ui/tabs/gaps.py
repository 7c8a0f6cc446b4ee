"""The tab for `fill` and `read`."""

import re
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import gradio as gr

from gemkiln import IMAGE_BUDGETS, Attachment, GemkilnError, RequestError
from gemkiln.api.holder import ModelHolder
from gemkiln.store.names import STARTER
from gemkiln_ui.chat.numbers import typed_value
from gemkiln_ui.chat.wording import in_page_words
from gemkiln_ui.rendering.encodings import ENCODINGS
from gemkiln_ui.rendering.pictures import inline_thumbnail
from gemkiln_ui.rendering.templates import render
from gemkiln_ui.tabs import PRIVATE, fragment, reporting_failure

GAP = re.compile(r"\[_+\]")
STRIPS = 8
ENCODING_CHOICES = [("Guess it", ""), *((label, name) for name, label in ENCODINGS.items())]
FILL_INFO = "A gap is square brackets, with an underscore for each token."
NO_CANVAS = (
    "This model writes left to right only. To fill or read, load a DiffusionGemma in Models."
)
READ_INFO = "One a line, with its labels after bars."


def build_gaps_tab(holder: ModelHolder, adapt: Callable[..., Any]) -> None:
    """`adapt` fires for another model."""

    def for_model() -> tuple[Any, ...]:
        try:
            denoises, sees = "diffusion" in holder.appliance.modes, holder.appliance.has_vision
        except GemkilnError:
            denoises = sees = True
        note = "" if denoises else render("note", text=NO_CANVAS, kind="warning")
        button, for_pictures = (
            partial(gr.update, interactive=denoises),
            partial(gr.update, visible=sees),
        )
        return note, button(), button(), for_pictures(), for_pictures()

    def attached(
        files: list[str] | None, budget: int, cut: bool, encoding: str
    ) -> list[Attachment]:
        how: dict[str, Any] = {
            "image_tokens": budget,
            "strip_tokens": STRIPS * budget if cut else None,
        }
        how["encoding"] = encoding or None
        return [holder.appliance.attach(file, Path(file).name, **how) for file in files or ()]

    def preview(*how: Any) -> str:
        return render("attached", attachments=attached(*how), inline=inline_thumbnail)

    def shared(seed: str, *how: Any) -> dict[str, Any]:
        return {
            "images": attached(*how),
            "seed": typed_value("seed", seed) if seed.strip() else None,
        }

    def fill(text: str, prompt: str, *rest: Any) -> str:
        filling = holder.appliance.fill(text, prompt.strip() or None, **shared(*rest))
        runs = list(zip(GAP.split(text), [*filling.gaps, ""], strict=True))
        return render("filling", runs=runs, stats=filling.stats)

    def read(text: str, typed: str, *rest: Any) -> str:
        reading = holder.appliance.read(text, _questions(typed), **shared(*rest))
        return render("reading", reading=reading, is_starter=holder.appliance.name == STARTER)

    unsupported = fragment()
    with gr.Row(equal_height=False):
        with gr.Column(elem_id="fill"):
            fragment("<h2>Fill the gaps</h2>")
            example = "Counting: 3 [__] 6 [_] 8"
            gapped = gr.Textbox(example, label="Text with gaps", info=FILL_INFO, lines=4)
            prompt = gr.Textbox(
                "Count from 3 to 8",
                label="The request that it answers",
                info="Blank asks for the gaps to be filled.",
                lines=2,
            )
            fill_button, filled = gr.Button("Fill", variant="primary"), fragment()
        with gr.Column(elem_id="read"):
            fragment("<h2>Read and classify</h2>")
            about = "It may be blank if there are files."
            text = gr.Textbox("You have won a cruise!", label="Text to read", info=about, lines=4)
            asked = "Is it spam? | yes | no\nWhat is it about? | money | travel | other"
            questions = gr.Textbox(asked, label="Questions", info=READ_INFO, lines=2)
            read_button, answers = gr.Button("Read", variant="primary"), fragment()
    with gr.Accordion("Files and seed, for both", open=False):
        files: list[Any] = [
            gr.File(label="Files", file_count="multiple", height=140),
            gr.Radio(list(IMAGE_BUDGETS), value=280, label="Soft tokens per picture"),
            gr.Checkbox(label=f"Cut a long picture into up to {STRIPS} strips"),
            gr.Dropdown(
                ENCODING_CHOICES, value="", label="Encoding of the texts", filterable=False
            ),
        ]
        seen = fragment(elem_id="attached")
        both = [gr.Textbox("", label="Seed of the gaps' noise", max_lines=1), *files]
    for triggers, work, inputs, result in (
        ([control.change for control in files], preview, files, seen),
        ([fill_button.click], fill, [gapped, prompt, *both], filled),
        ([read_button.click], read, [text, questions, *both], answers),
    ):
        reporting_failure(gr.on(triggers, _shown(work), inputs, result, **PRIVATE), result)
    adapt(for_model, None, [unsupported, fill_button, read_button, *files[1:3]], **PRIVATE)


def _shown(work: Callable[..., str]) -> Callable[..., Iterator[str]]:
    def run(*inputs: Any) -> Iterator[str]:
        yield render("note", text="Working…", kind="busy")
        try:
            yield work(*inputs)
        except GemkilnError as error:
            yield render("note", text=in_page_words(error), kind="error")

    return run


def _questions(typed: str) -> dict[str, list[str]]:
    questions = {}
    for line in filter(str.strip, typed.splitlines()):
        question, *labels = map(str.strip, line.split("|"))
        if len(labels) < 2 or question in questions:
            raise RequestError(
                f"The question {line!r:.80} has too few labels or is asked twice. "
                "Write each once, as: Is it spam? | yes | no"
            )
        questions[question] = labels
    if not questions:
        raise RequestError("There is no question. Write one, such as: Is it spam? | yes | no")
    return questions
