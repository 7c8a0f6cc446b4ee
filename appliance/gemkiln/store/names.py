"""Finds, places and removes the store's bundles by name."""

import re
import shutil
from pathlib import Path

from gemkiln.bundle.manifest import MANIFEST_FILE
from gemkiln.errors import BundleError, GemkilnError
from gemkiln.paths import home, user_path
from gemkiln.store.locks import locked

STARTER = "starter"
NAME = re.compile(r"\w[\w.+-]{0,99}")
PARTIAL_SUFFIX, PULL_SUFFIX = ".partial", ".pull"


def store() -> Path:
    return home() / "models"


def stored_models() -> list[Path]:
    """The bundles in the model store, newest first."""
    manifests = store().glob(f"[!.]*/{MANIFEST_FILE}")
    return [path.parent for path in sorted(manifests, key=lambda path: -path.stat().st_mtime)]


def unfinished_export(destination: Path) -> Path:
    return destination.with_name(f".{destination.name}{PARTIAL_SUFFIX}")


def unfinished_pull(destination: Path) -> Path:
    return destination.with_name(f".{destination.name}{PULL_SUFFIX}")


def unfinished_pulls() -> dict[str, Path]:
    folders = sorted(store().glob(f".*{PULL_SUFFIX}"))
    return {folder.name[1:].removesuffix(PULL_SUFFIX): folder for folder in folders}


def disk_used(folder: Path) -> int:
    """Without the holes of files that are still being filled."""
    files = (path.stat() for path in folder.rglob("*") if path.is_file())
    return sum(min(file.st_size, 512 * file.st_blocks) for file in files)


def discard_unfinished_pull(destination: Path) -> None:
    """For when the model has got there another way."""
    if unfinished_pull(destination).exists():
        with locked(destination):
            shutil.rmtree(unfinished_pull(destination))


def place_for(name: str) -> Path:
    if name == STARTER or not NAME.fullmatch(name):
        raise GemkilnError(
            f"A stored model cannot be called {name!r}. Give a --name of letters, digits, "
            f"dots and dashes, other than '{STARTER}'."
        )
    return store() / name


def find_model(model: str | Path) -> Path:
    stored = {path.name: path for path in stored_models()}
    folder = user_path(model)
    if str(model) in stored and not (folder / MANIFEST_FILE).exists():
        return stored[str(model)]
    if folder.exists():
        return folder
    if str(model) in unfinished_pulls():
        raise BundleError(f"The pull of '{model}' is unfinished. Run it again, and it resumes.")
    raise BundleError(
        f"'{model}' is neither a folder nor a model in {store()}. Use one of "
        f"{', '.join([*stored, STARTER])}, or get one with `gemkiln pull diffusiongemma`."
    )


def remove_model(name: str) -> None:
    """Removes a bundle, damaged or not, and what a killed pull or export left under its name."""
    # Only what the store lists can match, so no name leads out of it.
    traces = {name, f".{name}{PARTIAL_SUFFIX}", f".{name}{PULL_SUFFIX}"}
    if name.startswith(".") or not traces & {entry.name for entry in store().glob("*")}:
        raise GemkilnError(f"There is no model {name!r} in {store()}. `gemkiln models` lists them.")
    folder = store() / name
    aside = unfinished_export(folder)
    with locked(folder):
        for leftover in (aside, unfinished_pull(folder)):
            if leftover.exists():
                shutil.rmtree(leftover)
        if folder.is_symlink() or folder.is_file():
            folder.unlink()  # what it points to is not the store's
        elif folder.exists():
            shutil.rmtree(folder.rename(aside))  # so that no half of a bundle is ever listed
