"""`gemkiln chat`"""

import sys
from collections.abc import Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.text import Text

from gemkiln.appliance import Appliance
from gemkiln.cli.console import console, printable, say
from gemkiln.cli.models import (
    ContextOption,
    DeviceOption,
    ModelArgument,
    ThreadsOption,
    choose_model,
)
from gemkiln.errors import GemkilnError, RequestError
from gemkiln.events import Delta, Progress, Reply, Step
from gemkiln.options import read_options
from gemkiln.prompt.image_files import load_image

HELP = "/image FILE attaches a picture, /new starts over, /exit leaves. Ctrl-C stops a reply."


def chat(
    model: ModelArgument = None,
    prompt: Annotated[
        str | None, typer.Option("--prompt", "-p", help="Answer this and exit.")
    ] = None,
    image: Annotated[
        list[Path] | None, typer.Option(help="A picture for the first message; repeatable.")
    ] = None,
    device: DeviceOption = "auto",
    system: Annotated[str | None, typer.Option(help="A system prompt.")] = None,
    thinking: Annotated[bool, typer.Option("--thinking", help="Think before answering.")] = False,
    image_tokens: Annotated[int, typer.Option(help="70, 140, 280, 560 or 1120 a picture.")] = 280,
    max_tokens: Annotated[int | None, typer.Option(help="Most tokens of a reply.")] = None,
    max_steps: Annotated[int | None, typer.Option(help="Most denoising steps a canvas.")] = None,
    seed: Annotated[int | None, typer.Option(help="Makes replies repeatable.")] = None,
    context: ContextOption = None,
    threads: ThreadsOption = None,
) -> None:
    """Chat in the terminal. Piped input is answered as one message."""
    options = {
        "thinking": thinking,
        "image_tokens": image_tokens,
        "max_tokens": max_tokens,
        "max_steps": max_steps,
        "seed": seed,
    }
    read_options(options)  # mistakes show before the model loads
    pictures = [load_image(path, 1) for path in image or ()]
    if prompt is None and not sys.stdin.isatty():
        prompt = sys.stdin.read()
    if prompt is not None and not (prompt.strip() or pictures):
        raise RequestError("The message is empty. Give one with -p, or run this in a terminal.")
    with Appliance(choose_model(model)[0], device, context=context, threads=threads) as appliance:
        session = Session(appliance, system, options, pictures)
        if prompt is None:
            session.converse()
        else:
            session.ask(prompt)


class Session:
    def __init__(
        self,
        appliance: Appliance,
        system: str | None,
        options: dict[str, Any],
        pictures: Sequence[Any],
    ) -> None:
        self._appliance = appliance
        self._options = options
        self._opening = [{"role": "system", "content": system}] if system else []
        self._history: list[dict[str, Any]] = []
        self._pictures = list(pictures)

    def converse(self) -> None:
        with suppress(ImportError):
            import readline  # noqa: F401  (gives input() editing and history)
        say(f"{self._appliance.name}. {HELP}", "dim")
        with suppress(EOFError):
            while (line := input("> ").strip()) != "/exit":
                try:
                    self._handle(line)
                except GemkilnError as error:
                    say(f"Error: {error}", "red")
                except KeyboardInterrupt:
                    say("\nStopped.", "dim")

    def ask(self, text: str) -> None:
        parts = [{"type": "image", "image": picture} for picture in self._pictures]
        message = {"role": "user", "content": [*parts, {"type": "text", "text": text}]}
        events = self._appliance.stream([*self._opening, *self._history, message], **self._options)
        with closing(events), closing(ReplyPrinter(self._appliance)) as printer:
            for event in events:
                printer.show(event)
                if isinstance(event, Reply):
                    self._history += [message, {"role": "assistant", "content": event.text}]
                    self._pictures = []

    def _handle(self, line: str) -> None:
        command, _, argument = line.partition(" ")
        if line == "/new":
            self._history, self._pictures = [], []
        elif command == "/image" and argument:
            # Terminals quote the name of a file that is dropped on them.
            self._pictures.append(load_image(argument.strip().strip("'\""), 1))
            say("Attached to your next message.", "dim")
        elif line in ("/help", "/image"):
            say(HELP, "dim")
        elif line:
            self.ask(line)


class ReplyPrinter:
    """Text goes to standard output. A terminal also gets a line that shows the canvas."""

    def __init__(self, appliance: Appliance) -> None:
        self._appliance = appliance
        self._status = console.status("")
        self._unfinished_line = ""

    def show(self, event: Progress | Step | Delta | Reply) -> None:
        match event:
            case Progress():
                self._show_status(event.describe())
            case Step():
                draft = self._appliance.decode(event.draft)
                self._show_status(f"step {event.step}: {self._unfinished_line[-30:]}{draft}")
            case Delta():
                self._status.stop()
                self._write(event)
            case Reply():
                self._status.stop()
                print(self._unfinished_line, flush=True)
                self._unfinished_line = ""
                say(event.describe(), "dim")

    def close(self) -> None:
        self._status.stop()
        print(self._unfinished_line, end="", flush=True)

    def _write(self, delta: Delta) -> None:
        if delta.thinking:
            say(delta.thinking, "dim italic")
        if not sys.stdout.isatty():
            print(delta.text, end="", flush=True)
            return
        # The status line would erase a line that has been started, so lines are printed whole.
        lines, newline, self._unfinished_line = (
            self._unfinished_line + printable(delta.text)
        ).rpartition("\n")
        print(lines, end=newline, flush=True)

    def _show_status(self, text: str) -> None:
        if console.is_terminal and sys.stdout.isatty():
            line = Text(" ".join(printable(text).split()), "dim")
            line.truncate(console.width - 4, overflow="ellipsis")
            self._status.update(line)
            self._status.start()
