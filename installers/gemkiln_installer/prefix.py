"""The folder that holds the versions. Replacing the link `current` switches between them."""

from __future__ import annotations

import fcntl
import json
import os
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path

from gemkiln_installer import InstallError
from gemkiln_installer.description import DESCRIPTION

STATE_VERSION = 1
# A version that has never been current is what an interrupted install left.
ACTIVATED = "activated"


@dataclass
class State:
    """What lasts through upgrades. `outside` lists the files that were put beyond the prefix."""

    data: str
    port: int = 7860
    service: bool = False
    desktop: bool = False
    outside: list[str] = field(default_factory=list)
    format: int = STATE_VERSION


class Prefix:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.versions, self.bin = folder / "versions", folder / "bin"
        self.link, self.log = folder / "current", folder / "install.log"
        self._state, self._lock = folder / "gemkiln-install.json", folder / "gemkiln-install.lock"

    def problems(self) -> list[str]:
        with suppress(OSError):
            if not self._lock.exists() and any(self.folder.iterdir()):
                return [
                    f"{self.folder} holds other files. Give --prefix a folder for gemkiln alone, "
                    f"such as {self.folder / 'gemkiln'}."
                ]
        if any(character in str(self.folder) for character in ":\n"):
            return ["Python cannot live in a path with a colon or a new line. Change --prefix."]
        return []

    @contextmanager
    def locked(self) -> Iterator[int]:
        """Yields the lock, for children to hold: one may outlive a killed installer."""
        self.folder.mkdir(parents=True, exist_ok=True)
        with self._lock.open("a") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise InstallError(
                    f"Another install is at work in {self.folder}. Wait for it, and try again."
                ) from None
            yield lock.fileno()

    def state(self) -> State | None:
        try:
            stored = json.loads(self._state.read_bytes())
            # After a rollback, an older installer reads what a later one wrote.
            return State(**{f.name: stored[f.name] for f in fields(State) if f.name in stored})
        except (OSError, ValueError, TypeError):
            return None

    def save(self, state: State) -> None:
        write_whole(self._state, json.dumps(asdict(state), indent=1))

    def current(self) -> Path | None:
        return self.versions / self.link.resolve().name if self.link.is_dir() else None

    def previous(self) -> Path | None:
        others = [v for v in self._others() if (v / ACTIVATED).exists()]
        return max(others, key=lambda v: (v / ACTIVATED).read_text(), default=None)

    def unfinished(self) -> list[Path]:
        return [version for version in self._others() if not (version / ACTIVATED).exists()]

    def new_version(self, version: str) -> Path:
        """An environment cannot be moved, so it is built under its final name."""
        names = (self.versions / f"{version}-{number}" for number in range(1, 10**6))
        return next(name for name in names if not name.exists())

    def switch_to(self, version: Path) -> None:
        if (old := self.current()) and not (old / ACTIVATED).exists():  # killed just after a switch
            write_whole(old / ACTIVATED, str(time.time_ns()))
        os.sync()  # or a power cut could leave the link to files that were never written
        fresh = self.link.with_suffix(".new")
        fresh.unlink(missing_ok=True)
        fresh.symlink_to(version.relative_to(self.folder))
        fresh.replace(self.link)
        write_whole(version / ACTIVATED, str(time.time_ns()))

    def prune(self, keep: Path | None) -> None:
        for version in self._others():
            if version != keep and not processes_in(version):
                remove_version(version)

    def remove(self) -> None:
        """Only what is ours, in case the data folder lies here too."""
        self.link.unlink(missing_ok=True)
        for folder in (self.versions, self.bin):
            shutil.rmtree(folder, ignore_errors=True)
        for file in (self.log, self._state):
            file.unlink(missing_ok=True)
        if list(self.folder.iterdir()) == [self._lock]:  # or it stays, to mark the folder as ours
            self._lock.unlink()
            with suppress(OSError):
                self.folder.rmdir()

    def _others(self) -> list[Path]:
        return [version for version in self.versions.glob("*") if version != self.current()]


def remove_version(version: Path) -> None:
    (version / ACTIVATED).unlink(missing_ok=True)  # first, so that no half of it is rolled back to
    shutil.rmtree(version, ignore_errors=True)


def identity_of(version: Path) -> str | None:
    with suppress(OSError, ValueError, KeyError):
        return str(json.loads((version / DESCRIPTION).read_bytes())["identity"])
    return None


def processes_in(folder: Path) -> list[int]:
    """Those that were started from a Python in it, but for this one."""
    found = []
    for command in Path("/proc").glob("[0-9]*/cmdline"):
        with suppress(OSError):
            if command.read_bytes().startswith(os.fsencode(f"{folder.resolve()}/")):
                found.append(int(command.parent.name))
    return [process for process in found if process != os.getpid()]


def write_whole(path: Path, text: str, mode: int = 0o644) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.new")
    try:
        partial.write_bytes(os.fsencode(text))
        partial.chmod(mode)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
