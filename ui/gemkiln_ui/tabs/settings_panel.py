"""The Chat tab's settings. The browser holds their values, and sends them with each message."""

import json
from collections.abc import Callable
from typing import Any

import gradio as gr

from gemkiln import GemkilnError
from gemkiln.api.holder import ModelHolder
from gemkiln_ui.chat.numbers import LABELS
from gemkiln_ui.chat.settings import PACES, Settings
from gemkiln_ui.rendering.templates import render
from gemkiln_ui.tabs import PRIVATE, fragment

# With what a blank stands for.
RAW_ROWS = [
    {"max_tokens": "No limit", "temperature": "1"},
    {"top_k": "By mode", "top_p": "By mode"},
    {"max_steps": "By pace", "canvas_length": "The model's"},
    {"entropy_bound": "By pace", "confidence_threshold": "By pace"},
    {"draft_tokens": "As many as pay"},
]
MODE_INFO = "Diffusion writes a whole canvas at a time."
DRAFTER_INFO = "Speeds up left-to-right writing."
TOOLS_EXAMPLE = '[{"type": "function", "function": {"name": "get_weather"}}]'


def build_settings_panel(
    holder: ModelHolder, show: Callable[..., Any], adapt: Callable[..., Any]
) -> None:
    """`show` fires when the browser has other values to show, and `adapt` for another model."""

    def for_model() -> tuple[Any, ...]:
        try:
            denoises, drafts = "diffusion" in holder.appliance.modes, holder.appliance.has_drafter
        except GemkilnError:
            denoises = drafts = True
        only = "This model writes left to right only."
        return (
            gr.update(interactive=denoises),
            gr.update(interactive=denoises, info=MODE_INFO if denoises else only),
            gr.update(interactive=drafts, info=DRAFTER_INFO if drafts else "This model has none."),
        )

    fragment(render("settings_heading"))
    controls = _controls()
    defaults = Settings().model_dump(include=set(controls))
    names, listed = json.dumps(list(controls)), list(controls.values())
    gr.on(
        [control.change for control in listed],
        fn=None,
        inputs=listed,
        js=f"(...values) => {{ window.gemkiln?.takeSettings({names}, values); }}",
    )
    values = f"({{...{json.dumps(defaults)}, ...window.gemkiln.settings()}})"
    show(fn=None, outputs=listed, js=f"() => {names}.map((name) => {values}[name])")
    adapt(for_model, None, [controls[name] for name in ("pace", "mode", "drafter")], **PRIVATE)


def _controls() -> dict[str, Any]:
    controls: dict[str, Any] = {
        "system": gr.Textbox(
            label="System prompt", placeholder="How the model should behave", lines=3, max_lines=12
        ),
        "thinking": gr.Checkbox(label="Think first", info="Slower, and better at hard questions."),
        "pace": gr.Radio(
            [(pace.capitalize(), pace) for pace in PACES],
            value="balanced",
            label="Pace",
            info="Fast may garble a hard answer. Careful takes more steps.",
        ),
        "mode": gr.Radio(
            [("Diffusion", "diffusion"), ("Left to right", "autoregressive")],
            value="diffusion",
            label="Mode",
            info=MODE_INFO,
        ),
        "drafter": gr.Checkbox(True, label="Use the drafter", info=DRAFTER_INFO),
        "seed": gr.Textbox(label="Seed", placeholder="Random", max_lines=1),
    }
    with gr.Accordion("Raw settings", open=False):
        for row in RAW_ROWS:
            with gr.Row():
                for name, blank in row.items():
                    controls[name] = gr.Textbox(
                        label=LABELS[name], placeholder=blank, max_lines=1, min_width=90
                    )
        controls["tools"] = gr.Textbox(
            label="Tools",
            info="A JSON list. The page runs none: you type each call's result.",
            placeholder=TOOLS_EXAMPLE,
            lines=3,
        )
        controls["answer_schema"] = gr.Textbox(
            label="JSON Schema of the answer", placeholder='{"type": "object"}', lines=2
        )
    return controls
