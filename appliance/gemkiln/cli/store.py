"""`gemkiln models` and `gemkiln rm`"""

import json
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.filesize import decimal

from gemkiln.bundle.manifest import read_manifest
from gemkiln.cli.console import JsonOption, print_table, say
from gemkiln.errors import BundleError, GemkilnError
from gemkiln.store import (
    STARTER,
    default_model,
    disk_used,
    remove_model,
    stored_models,
    unfinished_pulls,
)


def models(as_json: JsonOption = False) -> None:
    """List the stored models. A star marks the one that runs when none is named."""
    default, stored = default_model(), stored_models()
    elsewhere = isinstance(default, Path) and not any(map(default.samefile, stored))
    entries = [_bundle(folder, folder.name, default) for folder in stored]
    entries += [_bundle(Path(default), str(default), default)] if elsewhere else []
    entries += [
        _entry(name, "unfinished", size=disk_used(folder))
        for name, folder in unfinished_pulls().items()
    ]
    entries += [_entry(STARTER, "built in", default=default == STARTER)]
    if as_json:
        print(json.dumps(entries, indent=1))
        return
    notes = {
        "unfinished": "unfinished: pull it again to resume",
        "unreadable": "unreadable: damaged, or from a newer gemkiln",
        "built in": "a toy that comes with gemkiln",
    }
    print_table(
        [["  NAME", "PRECISION", "TARGET", "SIZE", "SOURCE"]]
        + [
            [
                f"{'*' if entry['default'] else ' '} {entry['name']}",
                entry["precision"] or "",
                entry["target"] or "",
                decimal(entry["size"]) if entry["size"] else "",
                entry["source"] or notes[entry["state"]],
            ]
            for entry in entries
        ]
    )


def rm(name: Annotated[str, typer.Argument(help="A name that `gemkiln models` lists.")]) -> None:
    """Remove a stored model, or an unfinished pull."""
    if name == STARTER:
        raise GemkilnError("The starter comes with gemkiln, and stays. Name a stored model.")
    remove_model(name)
    say(f"Removed {name}.")


def _bundle(folder: Path, name: str, default: str | Path) -> dict[str, Any]:
    chosen = isinstance(default, Path) and default.samefile(folder)
    try:
        manifest = read_manifest(folder)
    except (BundleError, OSError):
        return _entry(name, "unreadable", default=chosen)
    facts = manifest.model_dump(include={"precision", "target"})
    return _entry(
        name, "ready", default=chosen, size=manifest.size, source=manifest.source.name, **facts
    )


def _entry(name: str, state: str, **facts: object) -> dict[str, Any]:
    blank = dict.fromkeys(["precision", "target", "size", "source"])
    return {"name": name, "state": state, "default": False, **blank, **facts}
