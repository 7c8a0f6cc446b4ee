"""Paths as users type them, and the folder where gemkiln keeps its data."""

import os
from pathlib import Path

from platformdirs import user_data_path


def user_path(path: str | os.PathLike[str]) -> Path:
    """Expands ~, but unlike Path.expanduser leaves a name such as ~draft.png alone."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def home() -> Path:
    """A new name in it must be added to gemkiln_installer/data.py, or a purge leaves it."""
    chosen = os.environ.get("GEMKILN_HOME")
    return user_path(chosen) if chosen else user_data_path("gemkiln", appauthor=False)
