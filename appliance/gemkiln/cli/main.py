"""The command line's entry point. Each command has a file, and imports what is slow inside it."""

import signal
import sys
from importlib.metadata import version
from typing import Annotated

import typer

from gemkiln.cli.bench import bench
from gemkiln.cli.chat import chat
from gemkiln.cli.console import say
from gemkiln.cli.export import export
from gemkiln.cli.serve import serve
from gemkiln.cli.verify import verify
from gemkiln.errors import GemkilnError

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)
for command in (serve, chat, export, verify, bench):
    app.command()(command)


@app.callback(invoke_without_command=True)
def root(
    context: typer.Context,
    show_version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False,
) -> None:
    """A private DiffusionGemma on this machine. With no command, serves the chat page."""
    if show_version:
        print(version("gemkiln"))
        raise typer.Exit
    if context.invoked_subcommand is None:
        serve()


def main() -> None:
    # As an exception, termination also removes whatever is half-written.
    signal.signal(signal.SIGTERM, lambda number, _frame: sys.exit(128 + number))
    try:
        app(prog_name="gemkiln")
    except GemkilnError as error:
        say(f"Error: {error}", "red")
        sys.exit(1)
