"""The command line's entry point. Each command has a file, and imports what is slow inside it."""

import io
import logging
import signal
import sys
from importlib.metadata import version
from typing import Annotated

import typer

from gemkiln.cli.batch import batch
from gemkiln.cli.bench import bench
from gemkiln.cli.chat import chat
from gemkiln.cli.console import Notices, say_error
from gemkiln.cli.doctor import doctor
from gemkiln.cli.export import export
from gemkiln.cli.fill import fill
from gemkiln.cli.importing import import_model
from gemkiln.cli.pull import pull
from gemkiln.cli.read import read
from gemkiln.cli.serve import serve
from gemkiln.cli.store import models, rm
from gemkiln.cli.verify import verify
from gemkiln.errors import GemkilnError

OWN_FLAGS = ("--help", "--version")

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)
for command in (serve, chat, batch, read, fill, pull, models, rm, export, verify, bench, doctor):
    app.command()(command)
app.command("import")(import_model)


@app.callback(invoke_without_command=True)
def root(
    show_version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False,
) -> None:
    """A private DiffusionGemma on this machine. With no command, serves the page and API."""
    if show_version:
        print(version("gemkiln"))
        raise typer.Exit


def main() -> None:
    # As an exception, termination also removes whatever is half-written.
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            signal.signal(number, lambda received, _frame: sys.exit(128 + received))
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    execute(sys.argv[1:])


def execute(arguments: list[str]) -> None:
    logging.getLogger("gemkiln").handlers = [Notices()]
    if not arguments or (arguments[0].startswith("-") and arguments[0] not in OWN_FLAGS):
        arguments.insert(0, "serve")
    try:
        app(arguments, prog_name="gemkiln")
    except GemkilnError as error:
        say_error(str(error))
        sys.exit(1)
    except OSError as error:
        say_error(f"{error}. Check the disk, the permissions and where output goes.")
        sys.exit(1)
