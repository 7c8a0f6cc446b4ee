"""The starter: a toy DiffusionGemma that comes with gemkiln, and is exported on first use."""

import hashlib
import shutil
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

from filelock import FileLock

from gemkiln.bundle.manifest import FORMAT_VERSION, Target, read_manifest
from gemkiln.errors import BundleError
from gemkiln.paths import home
from gemkiln.store.integrity import check_files
from gemkiln.store.names import STARTER

CHECKPOINT = Path(__file__).parent / "checkpoint"
DRAFTER_CHECKPOINT = Path(__file__).parent / "drafter"
NOTICE = (
    "This is the starter, a toy model. Try: Tell me a story. It can also greet, count, sort "
    "digits, spell a word and name a picture's main colour. "
    "To get DiffusionGemma, run: gemkiln pull diffusiongemma"
)


def starter_bundle(target: Target = "cpu") -> Path:
    """Each edition has its own folder, since two installations may share one data folder."""
    folder = home() / STARTER / _edition(target) / STARTER
    if _is_sound(folder):
        return folder
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.parent / "export.lock"):
            if not _is_sound(folder):  # or else another process has just made it
                shutil.rmtree(folder, ignore_errors=True)
                _export(folder, target)
    except OSError as error:
        raise _failure(f"Cannot write {folder}: {error.strerror}.") from error
    return folder


def _edition(target: Target) -> str:
    digest = hashlib.sha256(f"{version('gemkiln')} {FORMAT_VERSION} {target}".encode())
    for path in sorted([*CHECKPOINT.iterdir(), *DRAFTER_CHECKPOINT.iterdir()]):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:12]


def _is_sound(folder: Path) -> bool:
    try:
        check_files(folder, read_manifest(folder))
    except BundleError:
        return False
    return True


def _export(folder: Path, target: Target) -> None:
    """As a user would, and in a process of its own, so that serving never imports transformers."""
    command = [sys.executable, "-P", "-m", "gemkiln", "export", str(CHECKPOINT), "-o", str(folder)]
    command += ["--drafter", str(DRAFTER_CHECKPOINT), "--target", target]
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, check=False)
    if done.returncode:
        *_, reason = ["It was stopped.", *done.stderr.decode(errors="replace").splitlines()]
        raise _failure(reason.removeprefix("Error: "))


def _failure(reason: str) -> BundleError:
    return BundleError(
        f"The starter could not be exported. {reason} GEMKILN_HOME chooses where it goes."
    )
