"""`gemkiln models` and `gemkiln rm`"""

import json
from typing import Annotated

import typer
from rich.filesize import decimal

from gemkiln.cli.console import JsonOption, print_table, say
from gemkiln.errors import GemkilnError
from gemkiln.store.catalogue import list_models
from gemkiln.store.names import STARTER, remove_model


def models(as_json: JsonOption = False) -> None:
    """List the stored models. A star marks the one that runs when none is named."""
    entries = list_models()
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
                (entry["source"] or notes[entry["state"]])
                + (f" with the adapter {entry['adapter']}" if "adapter" in entry else ""),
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
