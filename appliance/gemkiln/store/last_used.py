"""Which model runs when none is named."""

import os
from contextlib import suppress
from pathlib import Path

from gemkiln.bundle.manifest import MANIFEST_FILE
from gemkiln.paths import home
from gemkiln.store.names import STARTER, stored_models


def default_model() -> str | Path:
    """The last one used if it is still there, else the newest in the store, else the starter."""
    with suppress(OSError, ValueError):
        last = os.fsdecode(_last_used().read_bytes())
        if last == STARTER:
            return STARTER
        if Path(last).is_absolute() and (Path(last) / MANIFEST_FILE).exists():
            return Path(last)
    return next(iter(stored_models()), STARTER)


def remember(model: str | Path) -> None:
    """Takes a bundle's path, or STARTER."""
    with suppress(OSError):  # a data folder that cannot be written must not stop a model running
        home().mkdir(parents=True, exist_ok=True)
        _last_used().write_bytes(os.fsencode(model if model == STARTER else Path(model).absolute()))


def _last_used() -> Path:
    return home() / "last-model"
