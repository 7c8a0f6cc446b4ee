"""Gives a finished bundle a drafter, or another one, and leaves its target as it is."""

from pathlib import Path

from gemkiln.bundle.manifest import (
    DRAFTER_FILES,
    FORMAT_VERSION,
    DrafterEntry,
    Manifest,
)
from gemkiln.store.integrity import mark_checked
from gemkiln.store.opening import open_bundle
from gemkiln_export.disk import amending, flush, require_space
from gemkiln_export.drafters.assistant.checkpoint import DrafterCheckpoint, read_drafter
from gemkiln_export.drafters.assistant.config import check_assistant
from gemkiln_export.hub.locate import locate
from gemkiln_export.plan import OnProgress, checksums, plan_drafter, replace_manifest, write_files


def find_drafter(source: str) -> DrafterCheckpoint:
    return read_drafter(*locate(source, check_kind=check_assistant))


def add_drafter(
    folder: Path, drafter: DrafterCheckpoint, on_progress: OnProgress | None = None
) -> Manifest:
    """Stopped at any point, it leaves a sound bundle: with the old drafter, none, or the new."""
    folder = folder.resolve()
    with amending(folder) as work:
        bundle = open_bundle(folder, with_drafter=False)
        bare = bundle.manifest
        plan = plan_drafter(
            drafter, bundle.model.text, bare.precision, bundle.embedding_element, bare.target
        )
        require_space(folder, plan.size, "The drafter")
        write_files([plan], work, on_progress)
        manifest = with_drafter(bare, drafter, work)
        flush(*work.iterdir())
        replace_manifest(bare, work, folder)
        for name in DRAFTER_FILES:
            (work / name).replace(folder / name)
        replace_manifest(manifest, work, folder)
    mark_checked(folder, manifest)
    return manifest


def with_drafter(manifest: Manifest, drafter: DrafterCheckpoint, written_in: Path) -> Manifest:
    return manifest.model_copy(
        update={
            "format_version": FORMAT_VERSION,
            "drafter": DrafterEntry(architecture="gemma4_assistant", source=drafter.source),
            "files": manifest.files | checksums(written_in, DRAFTER_FILES),
        }
    )
