"""`gemkiln chat`"""

import re
import shlex
from collections.abc import Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import Annotated, Any

import typer

from gemkiln.api.appliance import Appliance
from gemkiln.chat.request.options import read_options
from gemkiln.cli.choice import (
    CacheBitsOption,
    ContextOption,
    DeviceOption,
    LocalOption,
    MemoryOption,
    ModelArgument,
    ThreadsOption,
    served_or_opened,
)
from gemkiln.cli.console import say
from gemkiln.cli.flags import with_option_flags
from gemkiln.cli.inputs import (
    EncodingOption,
    ImageOption,
    SchemaOption,
    json_file,
    parts_of,
    pictures_of,
    with_piped,
)
from gemkiln.cli.printer import ReplyPrinter
from gemkiln.errors import GemkilnError, RequestError
from gemkiln.events import Reply
from gemkiln.options import CHAT_OPTIONS
from gemkiln.paths import user_path
from gemkiln.server.client import RemoteAppliance

HELP = "/file FILE attaches a file, /new starts over, /exit leaves. Ctrl-C stops a reply."


@with_option_flags(CHAT_OPTIONS)
def chat(
    model: ModelArgument = None,
    prompt: Annotated[
        str | None, typer.Option("--prompt", "-p", help="Answer this and exit.")
    ] = None,
    image: ImageOption = None,
    file: Annotated[
        list[Path] | None, typer.Option(help="Text, .docx, .xlsx, a picture or a PDF; repeatable.")
    ] = None,
    encoding: EncodingOption = None,
    device: DeviceOption = "auto",
    system: Annotated[str | None, typer.Option(help="A system prompt.")] = None,
    *,
    options: dict[str, Any],
    schema: SchemaOption = None,
    local: LocalOption = False,
    context: ContextOption = None,
    cache_bits: CacheBitsOption = None,
    memory_gb: MemoryOption = None,
    threads: ThreadsOption = None,
) -> None:
    """Chat in the terminal. Piped input is answered as one message, followed by any -p."""
    if schema:
        options["schema"] = json_file(schema, encoding)
    read_options(options)  # mistakes show before the model loads
    attached = [{"type": "image", "image": picture} for picture in pictures_of(image)]
    attached += [part for path in file or () for part in parts_of(path, encoding)]
    prompt = with_piped(prompt, wait=prompt is None, encoding=encoding)
    if prompt is not None and not (prompt.strip() or attached):
        raise RequestError("The message is empty. Give one with -p, or run this in a terminal.")
    settings = {"context": context, "cache_bits": cache_bits, "memory_gb": memory_gb}
    with served_or_opened(model, device, local, threads=threads, **settings) as appliance:
        session = Session(appliance, system, options, attached, encoding)
        if prompt is None:
            session.converse()
        else:
            session.ask(prompt)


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
        appliance: Appliance | RemoteAppliance,
        system: str | None,
        options: dict[str, Any],
        attached: Sequence[dict[str, Any]],
        encoding: str | None = None,
    ) -> None:
        self._encoding = encoding
        self._appliance = appliance
        self._options = options
        self._opening = [{"role": "system", "content": system}] if system else []
        self._history: list[dict[str, Any]] = []
        self._attached = list(attached)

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
                if self._history or self._attached:
                    say("/new drops the conversation so far and any attached files.", "dim")

    def ask(self, text: str) -> None:
        message = {"role": "user", "content": [*self._attached, {"type": "text", "text": text}]}
        events = self._appliance.stream([*self._opening, *self._history, message], **self._options)
        printer = ReplyPrinter(self._appliance.decode, self._options)
        with closing(events), closing(printer):
            for event in events:
                printer.show(event)
                if isinstance(event, Reply):
                    self._history += [message, {"role": "assistant", "content": event.text}]
                    self._attached = []

    def _handle(self, line: str) -> None:
        command, _, argument = line.partition(" ")
        if line == "/new":
            self._history, self._attached = [], []
        elif command in ("/file", "/image") and argument:
            self._attached += parts_of(Path(_typed_path(argument.strip())), self._encoding)
            say("Attached to your next message.", "dim")
        elif re.fullmatch(r"/\w+", line):
            say(HELP, "dim")
        elif line:
            self.ask(line)
