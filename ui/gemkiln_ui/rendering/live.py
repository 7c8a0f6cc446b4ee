"""The parts of a reply that change while it is written."""

from collections.abc import Callable

from markupsafe import escape

from gemkiln_ui.chat.running import Frame
from gemkiln_ui.chat.settings import Settings
from gemkiln_ui.rendering.canvas import as_written
from gemkiln_ui.rendering.markdown import unremembered_markdown
from gemkiln_ui.rendering.templates import render


class LiveParts:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._offer: dict[str, str] = {}
        self._shown: dict[str, object] = {}

    def changed(self, frame: Frame) -> dict[str, str]:
        """The HTML of each part that differs from the last frame's."""
        message, step, progress, wait = frame.message, frame.step, frame.progress, frame.wait
        is_thinking = bool(message.thinking and not message.text)
        new_step = step if frame.number else None  # a continued reply begins with its old draft
        # The offer stays between canvases, so that it does not move away under the pointer.
        offer = self._offer = self._offer or (self._settings.faster(wait) if wait else {})
        parts: dict[str, tuple[object, Callable[[], str]]] = {
            "thinking": (message.thinking, lambda: render("thought", text=message.thinking)),
            "answer": (message.text, lambda: unremembered_markdown(message.text)),
            "canvas": (step, lambda: render("draft", shown=as_written(step) if step else [])),
            "activity": (
                (new_step, progress, is_thinking),
                lambda: render(
                    "activity", step=new_step, progress=progress, is_thinking=is_thinking
                ),
            ),
            "wait": (wait, lambda: f"{escape(wait.describe())}." if wait else ""),
            "offer": (offer, lambda: render("offer", changes=offer) if offer else ""),
        }
        stale = [n for n, (source, _) in parts.items() if self._shown.get(n, ...) != source]
        self._shown = {name: source for name, (source, _) in parts.items()}
        return {name: parts[name][1]() for name in stale}
