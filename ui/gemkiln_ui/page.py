"""The page's layout."""

from pathlib import Path
from typing import Any

import gradio as gr

from gemkiln.api.holder import ModelHolder
from gemkiln_ui.rendering.markdown import code_colours
from gemkiln_ui.rendering.templates import render
from gemkiln_ui.tabs import PRIVATE, fragment
from gemkiln_ui.tabs.gaps import build_gaps_tab
from gemkiln_ui.tabs.models import build_models_tab
from gemkiln_ui.tabs.pulling import Puller
from gemkiln_ui.tabs.settings_panel import build_settings_panel

STATIC = Path(__file__).parent / "static"
# System fonts, since Gradio's own themes name fonts on the web.
THEME = gr.themes.Default(
    neutral_hue="zinc",
    radius_size="md",
    font=["system-ui", "Segoe UI", "Noto Sans", "sans-serif"],
    font_mono=["ui-monospace", "Consolas", "monospace"],
).set(
    # White on the default orange is too faint to read.
    button_primary_background_fill="*primary_700",
    button_primary_background_fill_hover="*primary_800",
    button_primary_background_fill_dark="*primary_700",
    button_primary_background_fill_hover_dark="*primary_800",
    body_text_color_subdued="*neutral_500",
    block_info_text_color="*neutral_500",
    input_placeholder_color="*neutral_500",
    input_placeholder_color_dark="*neutral_400",
    input_border_color_focus="*primary_600",
    input_border_color_focus_dark="*primary_400",
)
START = """
import(new URL("page/static/main.js", document.baseURI)).then((chat) => chat.start({
  showSettings: () => trigger("select"),
  showModels: () => trigger("expand"),
  modelChanged: () => trigger("apply"),
}), (error) => {
  console.error(error);
  document.querySelector("#unloaded").hidden = false;
});
"""


def styles() -> str:
    sheets = [path.read_text("utf-8") for path in sorted(STATIC.glob("*.css"))]
    return "\n".join([*sheets, code_colours()])


def build_page(holder: ModelHolder, puller: Puller, *, has_key: bool) -> gr.Blocks:
    page = gr.Blocks(title="gemkiln", analytics_enabled=False, fill_width=True)
    with page, gr.Tabs(elem_id="tabs") as tabs:
        with gr.Tab("Chat", id="chat", elem_id="chat-tab"), gr.Row(elem_id="chat-row"):
            chat: Any = fragment(render("chat", has_key=has_key), elem_id="chat", js_on_load=START)
            with gr.Column(elem_id="settings"):
                build_settings_panel(holder, show=chat.select, adapt=chat.apply)
        with gr.Tab("Fill and read", id="gaps", elem_classes="sheet"):
            build_gaps_tab(holder, adapt=chat.apply)
        with gr.Tab("Models", id="models", elem_classes="sheet") as models:
            build_models_tab(holder, puller, opened=[models.select, chat.expand])
        chat.expand(lambda: gr.Tabs(selected="models"), None, tabs, **PRIVATE)
    return page
