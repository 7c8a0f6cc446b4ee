"""Holds a bundle's files against its manifest.

Hashing 17 GB at every start would be slow, so a large file that has passed leaves a stamp of its
identity and change time under the data folder. Any write or copy outdates the stamp.
"""

import hashlib
import logging
from contextlib import suppress
from pathlib import Path

from gemkiln.bundle.manifest import Checksum, Manifest, damaged
from gemkiln.paths import home

ALWAYS_HASHED_BYTES = 64 << 20


def check_files(folder: Path, manifest: Manifest, *, trust_stamps: bool = True) -> None:
    for name, expected in manifest.files.items():
        if not (folder / name).is_file():
            raise damaged(folder, f"{name} is missing")
        size = (folder / name).stat().st_size
        if size != expected.size:
            raise damaged(folder, f"{name} has {size:,} bytes where {expected.size:,} are due")

    for name, expected in manifest.files.items():
        path = folder / name
        stamp = _stamp(path, expected)
        if trust_stamps and stamp:
            if stamp.exists():
                continue
            logging.getLogger("gemkiln").warning("Checking %s, which is new or has changed", path)
        with path.open("rb") as file:
            if hashlib.file_digest(file, "sha256").hexdigest() != expected.sha256:
                raise damaged(folder, f"{name} does not match its checksum")
        _leave(stamp)


def mark_checked(folder: Path, manifest: Manifest) -> None:
    """For the exporter, which hashed the files as it wrote them."""
    for name, expected in manifest.files.items():
        _leave(_stamp(folder / name, expected))


def _stamp(path: Path, expected: Checksum) -> Path | None:
    if expected.size <= ALWAYS_HASHED_BYTES:
        return None
    status = path.stat()
    identity = f"{expected.sha256} {status.st_ino} {status.st_mtime_ns} {status.st_ctime_ns}"
    return home() / "checked" / hashlib.sha256(identity.encode()).hexdigest()


def _leave(stamp: Path | None) -> None:
    if stamp:
        with suppress(OSError):  # without a stamp the next start is only slower
            stamp.parent.mkdir(parents=True, exist_ok=True)
            stamp.touch()
