"""Where gemkiln keeps its data, and how a model's name leads to a bundle."""

import os
from pathlib import Path

from platformdirs import user_data_path

from gemkiln.bundle.manifest import MANIFEST_FILE
from gemkiln.errors import BundleError


def user_path(path: str | os.PathLike[str]) -> Path:
    """Expands ~, but unlike Path.expanduser leaves a name such as ~draft.png alone."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def home() -> Path:
    chosen = os.environ.get("GEMKILN_HOME")
    return user_path(chosen) if chosen else user_data_path("gemkiln", appauthor=False)


def store() -> Path:
    return home() / "models"


def stored_models() -> list[Path]:
    """The bundles in the model store, newest first."""
    manifests = store().glob(f"[!.]*/{MANIFEST_FILE}")
    return [path.parent for path in sorted(manifests, key=lambda path: -path.stat().st_mtime)]


def find_model(model: str | Path) -> Path:
    stored = {path.name: path for path in stored_models()}
    folder = user_path(model)
    if str(model) in stored and not (folder / MANIFEST_FILE).exists():
        return stored[str(model)]
    if folder.exists():
        return folder
    known = f" Stored models: {', '.join(stored)}." if stored else ""
    raise BundleError(
        f"'{model}' is neither a folder nor a model in {store()}.{known} "
        "Make a bundle with `gemkiln export SOURCE -o DIR` and name that folder."
    )
