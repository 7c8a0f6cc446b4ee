"""The data folder: putting a kit's models into its store, and emptying it when asked to."""

from __future__ import annotations

import hashlib
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from gemkiln_installer import say, size_text
from gemkiln_installer.description import MODELS
from gemkiln_installer.kit import Kit

MANIFEST = "manifest.json"
OWN_FILES = ("conversations.sqlite", "conversations.sqlite-wal", "conversations.sqlite-shm")
LEFTOVERS = ("last-model", "models/.*.partial", "models/.*.pull", "models/.*.lock")
# In a folder that holds other things too, these names could be anyone's.
CACHES = ("starter", "checked", "servers", "writers", "self-test", "tactics", "bench", "bench.lock")


def xdg_folder(variable: str, usual: str) -> Path:
    return Path(os.environ.get(variable) or Path.home() / usual)


def default_data_folder() -> Path:
    return xdg_folder("XDG_DATA_HOME", ".local/share") / "gemkiln"


def models_to_add(kit: Kit, data: Path) -> dict[str, Path]:
    """With each one's place. A stored model of the same name is the user's, and stays."""
    stored = {hashlib.sha256(path.read_bytes()).hexdigest() for path in _manifests(data)}
    places = {}
    for name in kit.description.models:
        digest, place = kit.sums.get(f"{MODELS}/{name}/{MANIFEST}", ""), data / MODELS / name
        if digest not in stored:
            is_taken = os.path.lexists(place)
            places[name] = place.with_name(f"{name[:90]}-{digest[:8]}") if is_taken else place
    return places


def incomplete_models(kit: Kit, data: Path) -> list[str]:
    """Stored copies of the kit's own that lack a file."""
    folders = {kit.sums.get(f"{MODELS}/{n}/{MANIFEST}"): n for n in kit.description.models}
    lacking = []
    for manifest in _manifests(data):
        name = folders.get(hashlib.sha256(manifest.read_bytes()).hexdigest())
        files = kit.description.under(f"{MODELS}/{name}") if name else []
        if not all(manifest.with_name(Path(file).name).exists() for file in files):
            lacking.append(manifest.parent.name)
    return lacking


def partial_of(place: Path) -> Path:
    """Named as gemkiln's own unfinished exports are, so that `gemkiln rm` finds it."""
    return place.with_name(f".{place.name}.partial")


@contextmanager
def adding(kit: Kit, places: dict[str, Path]) -> Iterator[None]:
    """The models are copied first, and appear in the store only if the block succeeds."""
    try:
        for name, place in places.items():
            _copy(kit, f"{MODELS}/{name}", partial_of(place))
        yield
        for place in places.values():
            partial_of(place).rename(place)
            say(f"Stored the model {place.name}.")
    finally:
        for place in places.values():
            shutil.rmtree(partial_of(place), ignore_errors=True)


def purge(data: Path) -> None:
    bundles = [m.parent for m in _manifests(data) if m.with_name("backbone.onnx").exists()]
    is_ours = {path.name for path in data.glob("*")} <= {MODELS, *OWN_FILES, *LEFTOVERS, *CACHES}
    patterns = [*OWN_FILES, *LEFTOVERS, *(CACHES if is_ours else ())]
    for path in [*bundles, *(path for pattern in patterns for path in data.glob(pattern))]:
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink(missing_ok=True)
    for folder in (data / MODELS, data):
        with suppress(OSError):
            folder.rmdir()


def _manifests(data: Path) -> list[Path]:
    return list(data.glob(f"{MODELS}/[!.]*/{MANIFEST}"))


def _copy(kit: Kit, folder: str, to: Path) -> None:
    total, done = kit.description.size_of(folder), 0

    def advance(count: int) -> None:
        nonlocal done
        if total > 10**9 and 10 * (done + count) // total > 10 * done // total:
            say(f"  {100 * (done + count) // total}%")
        done += count

    say(f"Checking and copying {Path(folder).name} ({size_text(total)})")
    for name in kit.description.under(folder):
        kit.copy(name, to / Path(name).name, advance)
