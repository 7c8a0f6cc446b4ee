"""Messages and progress, on standard error so that standard output holds only results."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import DownloadColumn, Progress

console = Console(stderr=True, markup=False, highlight=False, emoji=False)

CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """A model's or a file name's escape codes must not drive the terminal."""
    return CONTROL_CHARACTERS.sub("", text)


def say(message: str, style: str | None = None) -> None:
    console.print(printable(message), style=style, soft_wrap=True)


@contextmanager
def progress_bar(label: str, *, in_bytes: bool = False) -> Iterator[Callable[[int, int], None]]:
    """Takes (done, total). Where there is no terminal, it logs a line for every tenth."""
    columns = [*Progress.get_default_columns(), *([DownloadColumn()] if in_bytes else [])]
    bar = Progress(*columns, console=console, transient=True, disable=not console.is_terminal)
    task = bar.add_task(label, total=None)
    logged = 0

    def update(done: int, total: int) -> None:
        nonlocal logged
        bar.start()
        bar.update(task, completed=done, total=total)
        if bar.disable and 10 * done // total > logged:
            logged = 10 * done // total
            say(f"{label}: {10 * logged}%")

    try:
        yield update
    finally:
        if not bar.disable:
            bar.stop()
