"""What there is to run: stored models, unfinished pulls, the starter and the last one used."""

from pathlib import Path
from typing import Any

from gemkiln.bundle.manifest import read_manifest
from gemkiln.errors import BundleError
from gemkiln.store.last_used import default_model
from gemkiln.store.names import STARTER, disk_used, stored_models, unfinished_pulls


def list_models() -> list[dict[str, Any]]:
    default, stored = default_model(), stored_models()
    elsewhere = isinstance(default, Path) and not any(map(default.samefile, stored))
    entries = [_bundle(folder, folder.name, default) for folder in stored]
    entries += [_bundle(Path(default), str(default), default)] if elsewhere else []
    entries += [
        _entry(name, "unfinished", size=disk_used(folder))
        for name, folder in unfinished_pulls().items()
    ]
    entries += [_entry(STARTER, "built in", default=default == STARTER)]
    return entries


def _bundle(folder: Path, name: str, default: str | Path) -> dict[str, Any]:
    chosen = isinstance(default, Path) and default.samefile(folder)
    try:
        manifest = read_manifest(folder)
    except (BundleError, OSError):
        return _entry(name, "unreadable", default=chosen)
    facts = manifest.model_dump(include={"precision", "target"})
    facts |= {"adapter": manifest.adapter.source.name} if manifest.adapter else {}
    return _entry(
        name, "ready", default=chosen, size=manifest.size, source=manifest.source.name, **facts
    )


def _entry(name: str, state: str, **facts: object) -> dict[str, Any]:
    blank = dict.fromkeys(["precision", "target", "size", "source"])
    return {"name": name, "state": state, "default": False, **blank, **facts}
