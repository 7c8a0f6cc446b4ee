"""Reads a checkpoint's config.json through transformers, which knows each version's spelling."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from gemkiln.errors import ExportError


@contextmanager
def configuration(folder: Path) -> Iterator[Any]:
    from transformers import AutoConfig  # takes seconds, so other errors come first

    try:
        yield AutoConfig.from_pretrained(folder, local_files_only=True)
    except ExportError:
        raise
    except Exception as error:  # transformers' validators raise types of their own
        reason = " ".join(str(error).split("For further information")[0].split())
        raise ExportError(
            f"The configuration in {folder} cannot be used: {reason}. "
            "Restore the checkpoint's own config.json and generation_config.json."
        ) from error


def require(setting: str, value: object, *supported: object) -> None:
    if value not in supported:
        raise ExportError(
            f"The checkpoint sets {setting} to {value!r}, which gemkiln does not implement. "
            f"Export one that has {' or '.join(map(repr, supported))}."
        )
