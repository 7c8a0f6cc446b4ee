"""Messages and progress, on standard error so that standard output holds only results."""

import logging
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Annotated, Protocol

import typer
from rich.console import Console
from rich.progress import DownloadColumn, Progress

from gemkiln.store import reports

console = Console(stderr=True, markup=False, highlight=False, emoji=False)

CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")

JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON.")]


class Update(Protocol):
    def __call__(self, done: int, total: int, /, label: str = ...) -> None: ...


def printable(text: str) -> str:
    """A model's or a file name's escape codes must not drive the terminal."""
    return CONTROL_CHARACTERS.sub("", text)


def say(message: str, style: str | None = None, *, try_it: str = "") -> None:
    """`try_it` is a command to type next, which is of no use to the page."""
    if reports.are_wanted():
        reports.send(reports.Notice(text=printable(message)))
    else:
        advice = f" Try it: {try_it}" if try_it else ""
        console.print(printable(message + advice), style=style, soft_wrap=True)


def say_error(message: str) -> None:
    say(message if reports.are_wanted() else f"Error: {message}", "red")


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
    """Where there is no terminal, it logs a line for every tenth."""
    if reports.are_wanted():
        yield _reporting(label)
        return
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
        if bar.disable and 10 * done // total > logged:
            logged = 10 * done // total
            say(f"{label}: {10 * logged}%")

    try:
        yield update
    finally:
        if not bar.disable:
            bar.stop()


def _reporting(label: str) -> Update:
    """Reports each new stage, and each hundredth."""
    reported = None

    def update(done: int, total: int, label: str = label) -> None:
        nonlocal reported
        if (mark := (label, 100 * done // total)) != reported:
            reported = mark
            reports.send(reports.Advance(stage=label, done=done, total=total))

    return update
