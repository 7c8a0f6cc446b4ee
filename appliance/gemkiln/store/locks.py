"""The lock that keeps two writers from one bundle."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from gemkiln.errors import ExportError


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Held by whoever writes or removes a bundle. The system frees it if they are killed."""
    lock = FileLock(folder.with_name(f".{folder.name}.lock"), blocking=False)
    try:
        lock.acquire()
    except Timeout:
        raise ExportError(
            f"Another pull or export is writing {folder}. Wait for it, or stop it."
        ) from None
    try:
        yield
    finally:
        Path(lock.lock_file).unlink(missing_ok=True)
        lock.release()
