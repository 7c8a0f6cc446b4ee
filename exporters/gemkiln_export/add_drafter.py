"""Gives a finished bundle a drafter, another one or none, and leaves its target as it is."""

from pathlib import Path

from gemkiln.bundle.manifest import (
    ANY_DRAFTER_FILES,
    FORMAT_VERSION,
    Manifest,
)
from gemkiln.store.integrity import mark_checked
from gemkiln.store.opening import open_bundle
from gemkiln_export.disk import amending, require_space
from gemkiln_export.drafters.checkpoint import DrafterCheckpoint, check_drafter, read_drafter
from gemkiln_export.hub.locate import locate
from gemkiln_export.plan import (
    OnProgress,
    checksums,
    plan_drafter,
    replace_manifest,
    swap_in,
    write_files,
)


def find_drafter(source: str) -> DrafterCheckpoint:
    return read_drafter(*locate(source, check_kind=check_drafter))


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
        swap_in(bare, manifest, work, folder, ANY_DRAFTER_FILES)
    mark_checked(folder, manifest)
    return manifest


def remove_drafter(folder: Path) -> Manifest:
    folder = folder.resolve()
    with amending(folder) as work:
        manifest = open_bundle(folder, with_drafter=False).manifest
        replace_manifest(manifest, work, folder)
        for name in ANY_DRAFTER_FILES:
            (folder / name).unlink(missing_ok=True)
    return manifest


def with_drafter(manifest: Manifest, drafter: DrafterCheckpoint, written_in: Path) -> Manifest:
    written = [name for name in ANY_DRAFTER_FILES if (written_in / name).exists()]
    return manifest.model_copy(
        update={
            "format_version": FORMAT_VERSION,
            "drafter": drafter.entry,
            "files": manifest.files | checksums(written_in, written),
        }
    )
