"""The chat page's layout and its handlers."""

import html
from collections.abc import Iterator
from typing import Any

import gradio as gr

from gemkiln import IMAGE_BUDGETS, Appliance, Delta, GemkilnError, Progress, Reply, Step
from gemkiln_ui.conversation import Conversation, Exchange, as_text

# System fonts, since Gradio's own themes name fonts on the web.
THEME = gr.themes.Default(font=["system-ui", "sans-serif"], font_mono=["ui-monospace", "monospace"])
CSS = """
.typed, .draft { white-space: pre-wrap; overflow-wrap: anywhere; }
.draft { opacity: 0.55; }
/* These would copy a typed message as markup, or offer to share a picture. */
#chat .message-buttons-right, #chat .user .icon-button-wrapper { display: none; }
#page { max-width: 56rem; width: 100%; margin: 0 auto; }
#status { min-height: 1.5em; opacity: 0.7; }
#notice { border-left: 3px solid var(--color-accent); padding-left: 0.7em; }
"""
IDLE: dict[str, Any] = {"submit_btn": True, "stop_btn": False}
BUSY: dict[str, Any] = {"submit_btn": False, "stop_btn": True}


def build_page(appliance: Appliance, notice: str) -> gr.Blocks:
    def answer(
        typed: dict[str, Any], conversation: Conversation, image_tokens: int, thinking: bool
    ) -> Iterator[tuple[Any, Any, Any]]:
        exchange = Exchange(typed["text"].strip(), typed["files"])
        if not (exchange.question or exchange.pictures):
            yield gr.skip(), gr.skip(), gr.skip()
            return
        try:
            events = appliance.stream(
                conversation.messages(exchange),
                image_tokens=image_tokens,
                thinking=thinking,
                truncate=True,
            )
            if conversation.is_answering(exchange):  # Enter was pressed twice
                events.close()
                yield gr.skip(), gr.skip(), gr.skip()
                return
            conversation.stop()  # a new message takes over from a reply that is still running
            exchange.cancel = events.close
            conversation.exchanges.append(exchange)
            yield conversation.shown(), gr.update(value=None, **BUSY), ""
            for event in events:
                line = _apply(event, exchange, appliance)
                if isinstance(event, Reply):
                    yield conversation.shown(), gr.update(**IDLE), line
                    return
                yield conversation.shown(), gr.skip(), line or gr.skip()
        except GemkilnError as error:
            # The message goes back into the box, to be mended and sent again.
            conversation.exchanges = [e for e in conversation.exchanges if e is not exchange]
            yield conversation.shown(), gr.update(value=typed, **IDLE), ""
            raise gr.Error(html.escape(str(error)), duration=None, print_exception=False) from None
        finally:
            exchange.end()
        # Gradio sends the last values once more, which would undo a Stop or a Clear.
        yield gr.skip(), gr.skip(), gr.skip()

    def stop(conversation: Conversation) -> tuple[Any, Any, str]:
        conversation.stop()
        return conversation.shown(), gr.update(**IDLE), "Stopped."

    def clear(conversation: Conversation) -> tuple[Any, Any, str]:
        conversation.stop()
        conversation.exchanges = []
        return [], gr.update(**IDLE), ""

    page = gr.Blocks(title="gemkiln", analytics_enabled=False, fill_height=True)
    with page, gr.Column(elem_id="page", scale=1):
        state = gr.State(Conversation())
        gr.Markdown(f"## gemkiln · {as_text(appliance.name)}")
        gr.Markdown(as_text(notice), visible=bool(notice), elem_id="notice")
        chat = gr.Chatbot(
            show_label=False,
            scale=1,
            min_height=240,
            buttons=["copy"],
            placeholder="Ask anything, with or without pictures.",
            elem_id="chat",
        )
        status = gr.Markdown(elem_id="status")
        box = gr.MultimodalTextbox(
            show_label=False,
            placeholder="Message",
            file_count="multiple",
            file_types=["image"],
            autofocus=True,
            max_plain_text_length=10**9,  # or a long paste turns into a file
            elem_id="message",
        )
        with gr.Row():
            budget = gr.Radio(
                list(IMAGE_BUDGETS),
                value=280,
                label="Soft tokens per picture",
                info="More shows finer detail, and takes longer to read.",
                scale=3,
            )
            think = gr.Checkbox(label="Think first", info="Slower, and better at hard questions.")
        shown = [chat, box, status]
        private: dict[str, Any] = {"api_visibility": "private", "show_progress": "hidden"}
        # The appliance has its own queue. Gradio's cancelling is not used, because it would drop
        # any message sent before the stopped reply's step has ended.
        inputs = [box, state, budget, think]
        box.submit(
            answer, inputs, shown, concurrency_limit=None, trigger_mode="multiple", **private
        )
        box.stop(stop, state, shown, **private)
        chat.clear(clear, state, shown, **private)
    return page


def _apply(event: Progress | Step | Delta | Reply, exchange: Exchange, appliance: Appliance) -> str:
    """Updates the exchange, and returns the new status line if there is one."""
    if isinstance(event, Step):
        exchange.draft = appliance.decode(event.draft)
        return (
            f"Canvas {event.canvas_index + 1}, step {event.step}: "
            f"{sum(event.accepted)} of {len(event.accepted)} positions accepted"
        )
    exchange.draft = ""
    if isinstance(event, Reply):
        exchange.end()
    if isinstance(event, Delta):
        exchange.answer += event.text
        exchange.thinking += event.thinking
        return ""
    return event.describe()
