"""Copies a bundle, and checks it on the way."""

import hashlib
import shutil
from collections.abc import Callable
from pathlib import Path

from gemkiln.bundle.manifest import MANIFEST_FILE, Manifest, damaged, read_manifest
from gemkiln.store.integrity import mark_checked
from gemkiln_export.disk import staged

PIECE_BYTES = 16 << 20


def copy_bundle(source: Path, destination: Path, report: Callable[[int, int], None]) -> Manifest:
    manifest, done = read_manifest(source), 0
    with staged(destination, manifest.size) as partial:
        for name, expected in manifest.files.items():
            if Path(name).name != name or not (source / name).is_file():
                raise damaged(source, f"{name} is missing")
            digest = hashlib.sha256()
            with (source / name).open("rb") as original, (partial / name).open("wb") as copy:
                while piece := original.read(PIECE_BYTES):
                    digest.update(piece)
                    done += copy.write(piece)
                    report(min(done, manifest.size), manifest.size)
            if digest.hexdigest() != expected.sha256:
                raise damaged(source, f"{name} does not match its checksum")
        shutil.copyfile(source / MANIFEST_FILE, partial / MANIFEST_FILE)
    mark_checked(destination, manifest)
    return manifest
