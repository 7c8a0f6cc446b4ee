"""The parts of the page that are Gradio's own components."""

from typing import Any

import gradio as gr

# The appliance has a queue of its own.
PRIVATE: dict[str, Any] = {
    "api_visibility": "private",
    "show_progress": "hidden",
    "concurrency_limit": None,
}


def reporting_failure(event: Any, result: gr.HTML) -> None:
    """If the event never ran, as in a tab that is signed out, the cause replaces the old result."""
    event.failure(fn=None, outputs=result, js="() => window.gemkiln.failureNote()")


def fragment(html: str = "", js_on_load: str | None = None, **settings: Any) -> gr.HTML:
    return gr.HTML(html, js_on_load=js_on_load, apply_default_css=False, **settings)
