"""The Chat tab's settings. The browser holds their values, and sends them with each message."""

import json
from collections.abc import Callable
from typing import Any

import gradio as gr

from gemkiln import GemkilnError
from gemkiln.api.holder import ModelHolder
from gemkiln_ui.chat.numbers import LABELS
from gemkiln_ui.chat.settings import DENOISING, PACES, Settings
from gemkiln_ui.rendering.templates import render
from gemkiln_ui.tabs import PRIVATE, fragment

# With what a blank stands for.
RAW_ROWS = [
    {"max_tokens": "No limit", "temperature": "The model's"},
    {"top_k": "By mode", "top_p": "By mode"},
    {"max_steps": "By pace", "canvas_length": "By pace"},
    {"entropy_bound": "By pace", "confidence_threshold": "By pace"},
    {"draft_tokens": "As many as pay"},
]
MODE_INFO = "Diffusion writes a whole canvas at a time."
DRAFTER_INFO = "Speeds up left-to-right writing by speculative decoding."
TOOLS_INFO = "Functions that the model may call. The page runs none: you type each call's result."
THINKING_INFO = "Slower, and better at hard questions."
CANNOT_THINK, CANNOT_CALL = "This model cannot think first.", "This model cannot call tools."
SCHEMA_INFO = "The answer is then JSON that fits it."
SCHEMA_EXAMPLE = {
    "type": "object",
    "properties": {"city": {"type": "string"}},
    "required": ["city"],
}
TOOLS_EXAMPLE = [
    {
        "type": "function",
        "function": {
            "name": "get_weather",
            "description": "Today's weather in a city.",
            "parameters": SCHEMA_EXAMPLE,
        },
    }
]


def build_settings_panel(
    holder: ModelHolder, show: Callable[..., Any], adapt: Callable[..., Any]
) -> None:
    """`show` fires when the browser has other values to show, and `adapt` for another model."""

    def for_model() -> tuple[Any, ...]:
        try:
            model = holder.appliance
            denoises = "diffusion" in model.modes
            thinks, calls = model.can_think, model.can_call_tools
        except GemkilnError:
            denoises = thinks = calls = True
        return (
            *(gr.update(visible=denoises or "hidden") for _ in ("mode", "pace", *DENOISING)),
            gr.update(interactive=thinks, info=THINKING_INFO if thinks else CANNOT_THINK),
            gr.update(interactive=calls, info=TOOLS_INFO if calls else CANNOT_CALL),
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
        trigger_mode="multiple",  # so that no change waits for, or is dropped by, an earlier one
    )
    values = f"({{...{json.dumps(defaults)}, ...window.gemkiln.settings()}})"
    show(fn=None, outputs=listed, js=f"() => {names}.map((name) => {values}[name])")
    adapt(
        for_model,
        None,
        [controls[name] for name in ("mode", "pace", *DENOISING, "thinking", "tools")],
        **PRIVATE,
    )


def _controls() -> dict[str, Any]:
    controls: dict[str, Any] = {
        "system": gr.Textbox(
            label="System prompt", placeholder="How the model should behave", lines=3, max_lines=12
        ),
        "thinking": gr.Checkbox(label="Think first", info=THINKING_INFO),
        "pace": gr.Radio(
            [(pace.capitalize(), pace) for pace in PACES],
            value="balanced",
            label="Pace",
            info="Fast answers sooner, and may garble a hard answer. Careful takes more steps.",
        ),
        "mode": gr.Radio(
            [("Diffusion", "diffusion"), ("Left to right", "autoregressive")],
            value="diffusion",
            label="Mode",
            info=MODE_INFO,
        ),
        "drafter": gr.Checkbox(True, label="Draft ahead", info=DRAFTER_INFO),
        "seed": gr.Textbox(label="Seed", placeholder="Random", max_lines=1),
    }
    with gr.Accordion("Tools", open=False):
        controls["tools"] = _json_box("Tools, as a JSON list", TOOLS_INFO, TOOLS_EXAMPLE)
    with gr.Accordion("Answer format", open=False):
        controls["answer_schema"] = _json_box("JSON Schema", SCHEMA_INFO, SCHEMA_EXAMPLE)
    with gr.Accordion("Raw settings", open=False):
        for row in RAW_ROWS:
            with gr.Row():
                for name, blank in row.items():
                    controls[name] = gr.Textbox(
                        label=LABELS[name], placeholder=blank, max_lines=1, min_width=90
                    )
    return controls


def _json_box(label: str, info: str, example: object) -> gr.Textbox:
    """The example replaces nothing that has been typed."""
    box = gr.Textbox(
        label=label, info=info, lines=3, max_lines=14, placeholder="None", elem_classes="json"
    )
    button = gr.Button("Fill in an example", size="sm")
    text = json.dumps(json.dumps(example, indent=1))
    button.click(fn=None, inputs=box, outputs=box, js=f"(typed) => typed?.trim() ? typed : {text}")
    return box
