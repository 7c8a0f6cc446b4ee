"""Reads a kit where it is: a folder, a tar, or a tar's parts. Nothing is unpacked twice."""

from __future__ import annotations

import hashlib
import io
import json
import tarfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

from gemkiln_installer import InstallError
from gemkiln_installer.description import DESCRIPTION, FOLDER, SUMS, Description

PIECE_BYTES = 8 << 20


class Joined(io.RawIOBase):
    """Several files as one."""

    def __init__(self, parts: list[Path]) -> None:
        self._parts = [(part, part.stat().st_size) for part in parts]
        self._position = 0
        self.size = sum(size for _, size in self._parts)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self.size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        offset = self._position
        for part, size in self._parts:
            if offset < size:
                with part.open("rb", buffering=0) as file:
                    file.seek(offset)
                    count = file.readinto(buffer) or 0
                self._position += count
                return count
            offset -= size
        return 0


class Kit:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._parts = [] if path.is_dir() else _parts(path)
        self._members: dict[str, tarfile.TarInfo] = {}
        if self._parts:
            joined = Joined(self._parts)
            self._tar = tarfile.TarFile(fileobj=io.BufferedReader(joined))
            with suppress(tarfile.TarError):  # what comes after a fault is then reported as missing
                for member in self._tar:
                    if member.offset_data + member.size <= joined.size:
                        self._members[member.name[len(FOLDER) + 1 :]] = member
        with self._open(SUMS) as sums:
            lines = sums.read().decode(errors="replace").splitlines()
        self.sums = {name: digest for digest, _, name in (line.partition("  ") for line in lines)}
        self.description = Description(**json.loads(self.read(DESCRIPTION)))

    def incomplete(self) -> list[str]:
        """Any problem that shows without reading the files."""
        absent = [name for name, size in self.description.sizes.items() if self._size(name) != size]
        if not absent:
            return []
        remedy = "Copy it again"
        if self.path.suffix == ".001":
            remedy = (
                f"Its parts were found up to {self._parts[-1].name}; put all in one folder, whole"
            )
        more = f" and {len(absent) - 1} more files" if absent[1:] else ""
        return [f"The kit is cut short or damaged: it lacks {absent[0]}{more}. {remedy}."]

    def read(self, name: str) -> bytes:
        return b"".join(self._pieces(name))

    def check(self, name: str) -> None:
        for _ in self._pieces(name):
            pass

    def copy(self, name: str, to: Path, advance: Callable[[int], object] = bool) -> None:
        to.parent.mkdir(parents=True, exist_ok=True)
        with to.open("wb") as file:
            for piece in self._pieces(name):
                advance(file.write(piece))

    def _pieces(self, name: str) -> Iterator[bytes]:
        digest = hashlib.sha256()
        try:
            with self._open(name) as file:
                for piece in iter(lambda: file.read(PIECE_BYTES), b""):
                    digest.update(piece)
                    yield piece
        except (OSError, tarfile.TarError) as error:
            raise self._damaged(f"{name} cannot be read ({error})") from error
        if digest.hexdigest() != self.sums.get(name):
            raise self._damaged(f"{name} does not match its checksum")

    def _open(self, name: str) -> IO[bytes]:
        if self._size(name) is None:
            raise self._damaged(f"{name} is missing")
        if not self._parts:
            return (self.path / name).open("rb")
        return self._tar.extractfile(self._members[name]) or io.BytesIO()

    def _size(self, name: str) -> int | None:
        if self._parts:
            return self._members[name].size if name in self._members else None
        return (self.path / name).stat().st_size if (self.path / name).is_file() else None

    def _damaged(self, fault: str) -> InstallError:
        return InstallError(f"The kit {self.path} is damaged: {fault}. Copy it again.")


def _parts(first: Path) -> list[Path]:
    parts = [first]
    while first.suffix == ".001" and first.with_suffix(f".{len(parts) + 1:03}").exists():
        parts.append(first.with_suffix(f".{len(parts) + 1:03}"))
    return parts
