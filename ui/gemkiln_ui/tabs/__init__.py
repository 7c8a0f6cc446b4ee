"""The parts of the page that are Gradio's own components."""

from typing import Any

import gradio as gr

# The appliance has a queue of its own.
PRIVATE: dict[str, Any] = {
    "api_visibility": "private",
    "show_progress": "hidden",
    "concurrency_limit": None,
}


def fragment(html: str = "", js_on_load: str | None = None, **settings: Any) -> gr.HTML:
    return gr.HTML(html, js_on_load=js_on_load, apply_default_css=False, **settings)
