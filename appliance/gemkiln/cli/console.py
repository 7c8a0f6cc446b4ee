"""Messages and progress, on standard error so that standard output holds only results."""

import logging
import os
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Annotated, Protocol

import typer
from rich.console import Console
from rich.progress import DownloadColumn, Progress

console = Console(stderr=True, markup=False, highlight=False, emoji=False)

CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")

# Set by the page, which draws a bar from the lines.
FINE_PROGRESS = "GEMKILN_FINE_PROGRESS"

JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON.")]


class Update(Protocol):
    def __call__(self, done: int, total: int, /, label: str = ...) -> None: ...


def printable(text: str) -> str:
    """A model's or a file name's escape codes must not drive the terminal."""
    return CONTROL_CHARACTERS.sub("", text)


def say(message: str, style: str | None = None) -> None:
    console.print(printable(message), style=style, soft_wrap=True)


class Notices(logging.Handler):
    """Shows what gemkiln logs without tearing a progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        say(record.getMessage(), "yellow")


def print_table(rows: Sequence[Sequence[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print(printable("  ".join(map(str.ljust, row, widths)).rstrip()))


@contextmanager
def progress_bar(label: str, *, in_bytes: bool = False) -> Iterator[Update]:
    """Where there is no terminal, it logs a line for every tenth, or for every hundredth."""
    marks = 100 if os.environ.get(FINE_PROGRESS) else 10
    columns = [*Progress.get_default_columns(), *([DownloadColumn()] if in_bytes else [])]
    bar = Progress(
        *columns,
        console=console,
        transient=True,
        disable=not console.is_terminal,
        redirect_stdout=sys.stdout.isatty(),
    )
    task = bar.add_task(label, total=None)
    logged = 0

    def update(done: int, total: int, label: str = label) -> None:
        nonlocal logged
        bar.start()
        bar.update(task, completed=done, total=total, description=label)
        if bar.disable and marks * done // total > logged:
            logged = marks * done // total
            say(f"{label}: {100 * logged // marks}%")

    try:
        yield update
    finally:
        if not bar.disable:
            bar.stop()
