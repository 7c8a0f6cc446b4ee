"""The Models tab: the machine, the stored models, and getting another."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any

import gradio as gr

from gemkiln import GemkilnError
from gemkiln.api.holder import ModelHolder
from gemkiln.store.names import STARTER
from gemkiln_ui.chat.wording import in_page_words, with_control_names
from gemkiln_ui.rendering.templates import render
from gemkiln_ui.tabs import PRIVATE, fragment, reporting_failure
from gemkiln_ui.tabs.pulling import Puller

POLL_SECONDS = 0.7
ON_BUTTONS = """
element.addEventListener("click", (event) => {
  const choice = event.target.closest("button[data-choice]")?.dataset;
  if (choice && (!choice.confirm || confirm(choice.confirm))) trigger("click", {...choice});
});
"""
REFRESH_CHAT = "() => { window.gemkiln?.refresh(); }"


def build_models_tab(
    holder: ModelHolder, puller: Puller, opened: Sequence[Callable[..., Any]]
) -> None:
    def listed(note: str = "", kind: str = "") -> str:
        appliance = None
        with suppress(GemkilnError):
            appliance = holder.appliance
        return render(
            "models",
            appliance=appliance,
            is_starter=bool(appliance and appliance.name == STARTER),
            memory=holder.memory(),
            models=holder.models(),
            note=note,
            kind=kind,
        )

    def progress(fault: str = "") -> tuple[str, gr.Timer]:
        is_busy = puller.is_busy  # first, so that the last tick shows the end
        html = render("pull", job=puller.job, fault=fault, reworded=with_control_names)
        return html, gr.Timer(active=is_busy)

    def refresh() -> tuple[Any, ...]:
        return *progress(), listed()

    def tick(*typed_names: str) -> tuple[Any, ...]:
        """A name that a model now has leaves its box, or the next model would be given it too."""
        shown = (*progress(), gr.skip()) if puller.is_busy else refresh()
        taken = job.name if (job := puller.job) else None
        return *shown, *("" if typed.strip() == taken else gr.skip() for typed in typed_names)

    def choose(event: gr.EventData) -> Iterator[str]:
        name = str(event.name)
        try:
            if event.choice == "remove":
                holder.remove(name)
                puller.forget(name)
                yield listed(f"Removed {name}.")
                return
            yield listed(f"Loading {name}…", "busy")
            holder.switch(name)
            yield listed(f"{name} is loaded.")
        except (GemkilnError, OSError) as error:
            yield listed(in_page_words(error), "error")

    def starting(command: Any) -> Callable[[str, str], tuple[str, gr.Timer]]:
        def start(source: str, name: str) -> tuple[str, gr.Timer]:
            try:
                puller.start(command, source, name)
            except GemkilnError as error:
                return progress(str(error))
            return progress()

        return start

    def name_box() -> gr.Textbox:
        return gr.Textbox("", label="Name in the store", placeholder="Its own", max_lines=1)

    stored = fragment(js_on_load=ON_BUTTONS, elem_id="models")
    fragment("<h2>Get a model</h2>")
    status = fragment(js_on_load=ON_BUTTONS, elem_id="pull")
    with gr.Row(equal_height=False):
        with gr.Column(elem_id="download"):
            source = gr.Textbox(
                "diffusiongemma",
                label="Download",
                info="diffusiongemma or gemma4 (52 GB each), or a Hugging Face id.",
                max_lines=1,
            )
            pull_name = name_box()
            pull = gr.Button("Pull", variant="primary")
        with gr.Column(elem_id="import"):
            folder = gr.Textbox(
                "",
                label="From a disk",
                info="A bundle's or a checkpoint's folder, on the server.",
                placeholder="/media/stick/diffusiongemma",
                max_lines=1,
            )
            import_name = name_box()
            import_button = gr.Button("Import")
    timer, names = gr.Timer(POLL_SECONDS, active=False), [pull_name, import_name]
    reporting_failure(
        gr.on(list(opened), refresh, None, [status, timer, stored], **PRIVATE), stored
    )
    reporting_failure(timer.tick(tick, names, [status, timer, stored, *names], **PRIVATE), status)
    reporting_failure(chosen := stored.click(choose, None, stored, **PRIVATE), stored)
    chosen.success(progress, None, [status, timer], **PRIVATE).then(fn=None, js=REFRESH_CHAT)
    reporting_failure(status.click(puller.stop, **PRIVATE), status)
    for button, command, boxes in (
        (pull, "pull", [source, pull_name]),
        (import_button, "import", [folder, import_name]),
    ):
        reporting_failure(
            button.click(starting(command), boxes, [status, timer], **PRIVATE), status
        )
