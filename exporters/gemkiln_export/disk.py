"""Disk space, and a folder that appears whole or not at all."""

import errno
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from rich.filesize import decimal

from gemkiln.errors import ExportError
from gemkiln.store.locks import locked
from gemkiln.store.names import PARTIAL_SUFFIX, unfinished_export


def _nearest_existing(path: Path) -> Path:
    return next(folder for folder in (path, *path.parents) if folder.exists())


def same_disk(one: Path, other: Path) -> bool:
    return _nearest_existing(one).stat().st_dev == _nearest_existing(other).stat().st_dev


def free_space(path: Path) -> int:
    return shutil.disk_usage(_nearest_existing(path)).free


def is_writable(path: Path) -> bool:
    existing = _nearest_existing(path)
    return existing.is_dir() and os.access(existing, os.W_OK | os.X_OK)


def require_space(path: Path, size: int, what: str) -> None:
    existing, free = _nearest_existing(path), free_space(path)
    if size > free:
        raise ExportError(
            f"{what} needs {decimal(size)} of disk space, and {existing} has {decimal(free)} "
            "free. Free some space, or use another disk."
        )


def require_vacant(destination: Path) -> None:
    with _explained(destination):
        if destination.exists() and (not destination.is_dir() or any(destination.iterdir())):
            raise ExportError(f"{destination} already exists. Remove it, or choose another folder.")
        # The finished bundle takes the empty folder's place, which these two cannot give up.
        if destination.exists() and (destination.resolve().is_mount() or destination.samefile(".")):
            raise ExportError(
                f"{destination} is a mount point or the current folder. "
                f"Choose a folder inside it, such as {destination / 'model'}."
            )


@contextmanager
def staged(destination: Path, size: int) -> Iterator[Path]:
    """A hidden folder beside `destination` that takes its name if the block succeeds.

    What a killed export left there is removed first; the lock shows that nobody is using it.
    """
    partial = unfinished_export(destination)
    with claimed(destination):
        try:
            shutil.rmtree(partial, ignore_errors=True)
            require_space(destination.parent, size, "The bundle")
            partial.mkdir()
            yield partial
            publish(partial, destination)
        finally:
            shutil.rmtree(partial, ignore_errors=True)


@contextmanager
def amending(bundle: Path) -> Iterator[Path]:
    """Keeps other writers from a bundle, and gives a folder on its disk in which to prepare."""
    work = bundle / PARTIAL_SUFFIX
    with _explained(bundle), locked(bundle):
        try:
            shutil.rmtree(work, ignore_errors=True)
            work.mkdir()
            yield work
        finally:
            shutil.rmtree(work, ignore_errors=True)


@contextmanager
def claimed(destination: Path) -> Iterator[None]:
    """Keeps other writers from a vacant place, and explains a failure of its disk."""
    with _explained(destination), _parents(destination), locked(destination):
        require_vacant(destination)
        yield


def publish(finished: Path, destination: Path) -> None:
    flush(*finished.iterdir(), finished)
    finished.rename(destination)
    flush(destination.parent)


@contextmanager
def _parents(destination: Path) -> Iterator[None]:
    """Creates the folders above `destination`, and removes those that end up empty."""
    created = [folder for folder in destination.parents if not folder.exists()]
    destination.parent.mkdir(parents=True, exist_ok=True)
    try:
        yield
    finally:
        with suppress(OSError):
            for folder in created:
                folder.rmdir()


@contextmanager
def _explained(destination: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        full = error.errno in (errno.ENOSPC, errno.EDQUOT)
        remedy = "Free some disk space" if full else "Choose another folder"
        raise ExportError(
            f"Cannot write {destination}: {error.strerror}. {remedy} and try again."
        ) from error


def flush(*paths: Path) -> None:
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
