"""`gemkiln chat`"""

import re
import select
import shlex
import sys
from collections.abc import Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import Annotated, Any

import typer

from gemkiln.appliance import Appliance
from gemkiln.cli.console import say
from gemkiln.cli.models import (
    ContextOption,
    DeviceOption,
    ModelArgument,
    ThreadsOption,
    choose_model,
)
from gemkiln.cli.printer import ReplyPrinter
from gemkiln.errors import GemkilnError, RequestError
from gemkiln.events import Reply
from gemkiln.home import user_path
from gemkiln.options import read_options
from gemkiln.prompt.image_files import load_image

PIPE_PATIENCE_SECONDS = 3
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
    """Chat in the terminal. Piped input is answered as one message, followed by any -p."""
    options = {
        "thinking": thinking,
        "image_tokens": image_tokens,
        "max_tokens": max_tokens,
        "max_steps": max_steps,
        "seed": seed,
    }
    read_options(options)  # mistakes show before the model loads
    pictures = [load_image(path, 1) for path in image or ()]
    if not sys.stdin.isatty():
        prompt = "\n\n".join(filter(None, [_piped_text(wait=prompt is None), prompt]))
    if prompt is not None and not (prompt.strip() or pictures):
        raise RequestError("The message is empty. Give one with -p, or run this in a terminal.")
    with Appliance(choose_model(model)[0], device, context=context, threads=threads) as appliance:
        session = Session(appliance, system, options, pictures)
        if prompt is None:
            session.converse()
        else:
            session.ask(prompt)


def _piped_text(*, wait: bool) -> str:
    # A script may leave standard input open without meaning to send anything.
    if not (wait or select.select([sys.stdin], [], [], PIPE_PATIENCE_SECONDS)[0]):
        say(f"Nothing came on standard input in {PIPE_PATIENCE_SECONDS} s; going on without it.")
        return ""
    try:
        return sys.stdin.buffer.read().decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise RequestError(
            f"Standard input is not UTF-8 text at byte {error.start + 1}. "
            "Convert it, or use --image for a picture."
        ) from None


def _typed_path(typed: str) -> str:
    """Terminals quote or escape the name of a file that is dropped on them."""
    with suppress(ValueError):
        [unquoted] = shlex.split(typed)
        if user_path(unquoted).exists():
            return unquoted
    return typed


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
            import readline  # gives input() editing and history

            if "libedit" not in (readline.__doc__ or ""):
                readline.parse_and_bind("set enable-bracketed-paste on")  # a paste is one message
        say(f"{self._appliance.name}. {HELP}", "dim")
        while True:
            try:
                line = input("> ").strip()
                if line in ("/exit", "/quit"):
                    return
                self._handle(line)
            except EOFError:
                return
            except KeyboardInterrupt:
                say("\nStopped. /exit or Ctrl-D leaves.", "dim")
            except GemkilnError as error:
                say(f"Error: {error}", "red")
                if self._history or self._pictures:
                    say("/new drops the conversation so far and any attached pictures.", "dim")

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
            self._pictures.append(load_image(_typed_path(argument.strip()), 1))
            say("Attached to your next message.", "dim")
        elif re.fullmatch(r"/\w+", line):
            say(HELP, "dim")
        elif line:
            self.ask(line)
