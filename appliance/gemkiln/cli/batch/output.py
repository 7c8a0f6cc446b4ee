"""A batch's output file, which is also the record from which a stopped batch goes on."""

import json
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from gemkiln.cli.batch.entries import Entry
from gemkiln.errors import GemkilnError

ROW_START = b'{"line": '


class OutputFile:
    """Each row has the `digest` of its entry, so that entries may be moved, mended or added."""

    def __init__(self, path: Path, entries: Sequence[Entry]) -> None:
        self._path = path
        *lines, torn = (path.read_bytes() if path.exists() else b"").split(b"\n")
        if torn and not (ROW_START.startswith(torn) or torn.startswith(ROW_START)):
            raise self._foreign(len(lines) + 1, "is no row of a batch")
        waiting, kept = Counter(entry.digest for entry in entries), []
        for number, line in enumerate(lines, 1):
            if not line.strip() or (digest := self._answered(line, number)) is None:
                continue
            if not waiting[digest]:
                fault = "answers a request that the input does not have, or had another --schema"
                raise self._foreign(number, fault)
            waiting[digest] -= 1
            kept.append(line + b"\n")
        if torn or len(kept) < len(lines):
            self._replace(b"".join(kept))
        self.left: list[Entry] = []
        for entry in reversed(entries):  # of equal entries, the first ones were answered
            if waiting[entry.digest]:
                waiting[entry.digest] -= 1
                self.left.append(entry)
        self.left.reverse()
        path.open("ab").close()  # a path that cannot be written shows before the model loads

    def add(self, entry: Entry, row: dict[str, Any]) -> None:
        _write(self._path, "ab", json.dumps(row | {"digest": entry.digest}).encode() + b"\n")

    def _answered(self, line: bytes, number: int) -> str | None:
        """The digest of a row, or None if it is a failure, which is tried again."""
        try:
            row = json.loads(line)
            digest = str(row["digest"])
        except (ValueError, LookupError, TypeError):
            raise self._foreign(number, "is no row of a batch") from None
        return None if row.get("error") else digest

    def _replace(self, content: bytes) -> None:
        _write(new := self._path.with_name(f".{self._path.name}.new"), "wb", content)
        new.replace(self._path)

    def _foreign(self, number: int, fault: str) -> GemkilnError:
        return GemkilnError(
            f"Line {number} of {self._path} {fault}. The file is unchanged: name another --output."
        )


@contextmanager
def resumed(path: Path, entries: Sequence[Entry]) -> Iterator[OutputFile]:
    lock = FileLock(path.with_name(f".{path.name}.lock"), blocking=False)
    try:
        with lock:
            try:
                yield OutputFile(path, entries)
            finally:
                Path(lock.lock_file).unlink(missing_ok=True)
    except Timeout:
        raise GemkilnError(f"Another batch is writing {path}. Wait for it, or stop it.") from None
    except OSError as error:
        raise GemkilnError(
            f"Cannot write {path}: {error.strerror}. Mend that, and run the same command to go on."
        ) from error


def _write(path: Path, mode: str, content: bytes) -> None:
    with path.open(mode) as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
