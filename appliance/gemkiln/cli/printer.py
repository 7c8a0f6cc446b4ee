"""Shows a reply in the terminal as it forms."""

import sys
from collections.abc import Callable, Mapping
from typing import Any

from rich.console import Group
from rich.live import Live
from rich.text import Text

from gemkiln.api.waiting import Wait, WaitEstimator
from gemkiln.cli.console import console, printable, say
from gemkiln.events import Delta, Event, Progress, Reply, Step
from gemkiln.families import CHAT_FORMATS

# Terminals disagree on the width of some scripts, and a line that wrapped could not be erased.
WRAP_OFF, WRAP_ON = "\x1b[?7l", "\x1b[?7h"


def _wait_lines(wait: Wait | None) -> list[str]:
    if not wait:
        return []
    named = {f"--{name.replace('_', '-')}": value for name, value in wait.faster.items()}
    flags = ", ".join(f"{flag} {value}" if value else f"no {flag}" for flag, value in named.items())
    return [f"{wait.describe()}." + (f" Faster: {flags}" if flags else "")]


class ReplyPrinter:
    """Text goes to standard output and thinking to standard error.

    A terminal also gets a live area with the canvas. That would erase a line that has been begun,
    so the unfinished line stays in the area until it is whole.
    """

    def __init__(self, decode: Callable[[list[int]], str], options: Mapping[str, Any]) -> None:
        self._decode = decode
        self._estimator = WaitEstimator(options)
        self._live = Live(console=console, transient=True, redirect_stdout=False)
        self._on_terminal = console.is_terminal and sys.stdout.isatty()
        self._line = ""
        self._in_thought = False

    def show(self, event: Event) -> None:
        wait = _wait_lines(self._estimator.update(event))
        match event:
            case Progress():
                self._show_live("", event.describe(), *wait)
            case Step():
                status = f"canvas {event.canvas_index + 1}, step {event.step}: "
                status += f"{sum(event.accepted)} of {len(event.accepted)} tokens accepted"
                self._show_live(self._draft(event), status, *wait)
            case Delta():
                self._hide_live()
                self._add(event.thinking or event.text, in_thought=bool(event.thinking))
                self._show_live("", "")
            case Reply():
                self._hide_live()
                self._add("\n", in_thought=False)
                say(event.describe(), "dim")

    def close(self) -> None:
        self._hide_live()
        if self._line:
            self._add("\n", in_thought=self._in_thought)

    def _draft(self, step: Step) -> str:
        """Decoding drops the marker that opens a reply's thought, but not the label after it."""
        draft = self._decode(step.draft)
        if step.canvas_index == 0:
            for chat_format in CHAT_FORMATS.values():
                draft = draft.removeprefix(chat_format.markers.thought_label)
        return draft

    def _add(self, text: str, *, in_thought: bool) -> None:
        if self._line and in_thought != self._in_thought:
            self._add("\n", in_thought=self._in_thought)
        self._in_thought = in_thought
        if not (in_thought or sys.stdout.isatty()):
            print(text, end="", flush=True)
            return
        lines, newline, self._line = (self._line + printable(text)).rpartition("\n")
        if newline and in_thought:
            say(lines, "dim italic")
        elif newline:
            print(lines, flush=True)

    def _show_live(self, draft: str, *status: str) -> None:
        if not self._on_terminal:
            return
        text = Text.assemble(
            (self._line, "dim italic" if self._in_thought else ""), (printable(draft), "dim")
        )
        # An area taller than the screen could not be erased.
        lines = text.wrap(console, console.width)[-max(1, console.height - 2 - len(status)) :]
        self._live.update(Group(*lines, *(Text(line, "cyan", no_wrap=True) for line in status)))
        if not self._live.is_started:
            console.file.write(WRAP_OFF)
            self._live.start(refresh=True)

    def _hide_live(self) -> None:
        if self._live.is_started:
            self._live.stop()
            print(WRAP_ON, end="", file=console.file, flush=True)
