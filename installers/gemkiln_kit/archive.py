"""Writes a kit as one tar, or as parts of one."""

import glob
import io
import tarfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from gemkiln import GemkilnError
from gemkiln_export.disk import flush, require_space
from gemkiln_installer.description import FOLDER
from gemkiln_kit.contents import INSTALL_SCRIPT, Entry

MOST_PARTS = 999


class Parts(io.RawIOBase):
    """Hidden files beside `output`, of `part_size` bytes each but for the last."""

    def __init__(self, output: Path, part_size: int, advance: Callable[[int], None]) -> None:
        self._output, self._part_size, self._advance = output, part_size, advance
        self._position = 0
        self.paths: list[Path] = []

    def writable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def write(self, content: Any) -> int:
        number, used = divmod(self._position, self._part_size)
        if number == len(self.paths):
            self.paths.append(self._output.with_name(f".{self._output.name}.{number}.partial"))
        with self.paths[number].open("ab" if used else "wb") as file:
            count = file.write(memoryview(content)[: self._part_size - used])
        self._position += count
        self._advance(self._position)
        return count


def require_vacant(output: Path) -> None:
    if output.suffix != ".tar" or not output.parent.is_dir():
        raise GemkilnError(f"Cannot write {output}. Name a .tar file, in a folder that exists.")
    script = output.with_name(INSTALL_SCRIPT.name)
    if script.exists() and b"# Installs gemkiln from the kit" not in script.read_bytes():
        raise GemkilnError(f"{script} is not gemkiln's, and is in the way. Choose another folder.")
    # Parts of an earlier kit would be read as this one's.
    if taken := [
        *filter(Path.exists, [output]),
        *output.parent.glob(f"{glob.escape(output.name)}.*"),
    ]:
        raise GemkilnError(f"{taken[0]} already exists. Remove it, or choose another name.")


def write_kit(
    files: dict[str, Entry], output: Path, part_size: int | None, report: Callable[[int, int], None]
) -> list[Path]:
    """With install.sh beside it, which installs from the tar without unpacking it."""
    total = sum(entry.size + 2 * tarfile.BLOCKSIZE for entry in files.values())
    if part_size and total > MOST_PARTS * part_size:
        raise GemkilnError(f"That would be more than {MOST_PARTS} parts. Choose a larger size.")
    require_space(output.parent, total, "The kit")
    parts = Parts(output, part_size or 2**62, lambda done: report(min(done, total), total))
    try:
        with (
            io.BufferedWriter(parts, 8 << 20) as stream,
            tarfile.TarFile(fileobj=stream, mode="w", format=tarfile.GNU_FORMAT) as tar,
        ):
            for name, entry in files.items():
                _add(tar, name, entry)
        flush(*parts.paths)  # a stick may be pulled out as soon as this ends
        names = [f"{output.name}.{number:03}" for number in range(1, len(parts.paths) + 1)]
        places = [output.with_name(name) for name in names] if part_size else [output]
        output.with_name(INSTALL_SCRIPT.name).write_bytes(INSTALL_SCRIPT.read_bytes())
        return [path.rename(place) for path, place in zip(parts.paths, places, strict=True)]
    finally:
        for path in parts.paths:
            path.unlink(missing_ok=True)


def _add(tar: tarfile.TarFile, name: str, entry: Entry) -> None:
    member = tarfile.TarInfo(f"{FOLDER}/{name}")
    member.size, member.mtime = entry.size, int(time.time())
    member.mode = 0o755 if name == INSTALL_SCRIPT.name else 0o644
    content = entry.content
    with content.open("rb") if isinstance(content, Path) else io.BytesIO(content) as file:
        tar.addfile(member, file)
