"""Finds where a pull reads from: the hub, a folder, or else the hub's cache."""

import os
from dataclasses import dataclass
from pathlib import Path

import huggingface_hub

from gemkiln.bundle.manifest import Source
from gemkiln.errors import ExportError
from gemkiln_export.adapters.checkpoint import ADAPTER_FILES, is_adapter
from gemkiln_export.checkpoint.tensors import (
    ADAPTER_CONFIG_FILE,
    INDEX_FILE,
    SINGLE_FILE,
    shard_names,
)
from gemkiln_export.hub.names import Origin
from gemkiln_export.hub.repository import Repository


@dataclass(frozen=True)
class Folder:
    path: Path
    source: Source


def reach(origin: Origin) -> Repository | Folder:
    """The cache stands in for a hub that is out of reach or refuses, if it has every file."""
    if origin.on_disk:
        return Folder(Path(origin.name), Source(name=origin.name))
    try:
        return Repository(origin.name, origin.revision)
    except ExportError:
        if cached := _whole_in_cache(origin):
            return Folder(cached, Source(name=origin.name, revision=cached.name))
        raise


def holds_adapter(place: Repository | Folder) -> bool:
    def has(name: str) -> bool:
        if isinstance(place, Folder):
            return os.path.exists(place.path / name)  # noqa: PTH110  (false if unreadable)
        return place.find(name) is not None

    return has(ADAPTER_CONFIG_FILE) and is_adapter(
        [ADAPTER_CONFIG_FILE, *filter(has, (SINGLE_FILE, INDEX_FILE))]
    )


def _whole_in_cache(origin: Origin) -> Path | None:
    for marker in ("config.json", ADAPTER_CONFIG_FILE):
        found = huggingface_hub.try_to_load_from_cache(
            origin.name, marker, revision=origin.revision
        )
        if isinstance(found, str):
            folder = Path(found).parent
            names = shard_names(folder) if marker == "config.json" else ADAPTER_FILES
            if all((folder / name).exists() for name in names):
                return folder
    return None
