"""Finds an adapter's folder. One on the hub is downloaded whole to the Hugging Face cache."""

from pathlib import Path

import huggingface_hub

from gemkiln.bundle.manifest import Source
from gemkiln.errors import ExportError
from gemkiln.paths import user_path
from gemkiln_export.adapters.checkpoint import ADAPTER_FILES
from gemkiln_export.checkpoint.folder import reading
from gemkiln_export.hub.names import HUB_ID
from gemkiln_export.hub.refusals import explain


def locate_adapter(source: str) -> tuple[Path, Source]:
    with reading(path := user_path(source)):
        if source and path.exists():
            return path, Source(name=str(path.resolve()))
    if not HUB_ID.fullmatch(source):
        raise ExportError(
            f"The adapter '{source}' does not exist. Name its folder, or its Hugging Face id."
        )
    try:
        folder = Path(huggingface_hub.snapshot_download(source, allow_patterns=[*ADAPTER_FILES]))
    except Exception as error:  # the hub's client lets its HTTP library's errors through
        raise ExportError(f"Cannot download the adapter {source}: {explain(error)}") from error
    return folder, Source(name=source, revision=folder.name)
