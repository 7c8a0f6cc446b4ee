"""Writes the bundle of a checkpoint that is on disk, or can be put there whole."""

from collections.abc import Callable
from pathlib import Path

from gemkiln.bundle.integrity import mark_checked
from gemkiln.bundle.manifest import Manifest, Precision
from gemkiln_export.checkpoint.config import describe
from gemkiln_export.checkpoint.folder import Checkpoint, read_checkpoint
from gemkiln_export.checkpoint.locate import locate
from gemkiln_export.disk import require_space, require_vacant, same_disk, staged
from gemkiln_export.plan import bundle_size, plan_bundle
from gemkiln_export.weights.file import fill

# Called with the bytes that are done, and their total.
OnProgress = Callable[[int, int], None]


def export(
    source: str,
    destination: Path,
    precision: Precision,
    on_progress: OnProgress | None = None,
    template: Path | None = None,
) -> Manifest:
    def require_room(settings: Path, download: int) -> None:
        size = bundle_size(describe(settings, {}, {}), precision)
        if same_disk(settings, destination):
            require_space(destination, size + download, "The download with its bundle")
        require_space(destination, size, "The bundle")

    require_vacant(destination)  # before a download, and again under the lock
    checkpoint = read_checkpoint(*locate(source, require_room), template=template)
    return write_bundle(checkpoint, destination, precision, on_progress)


def write_bundle(
    checkpoint: Checkpoint,
    destination: Path,
    precision: Precision,
    on_progress: OnProgress | None = None,
) -> Manifest:
    destination = destination.resolve()
    plan = plan_bundle(checkpoint, precision)
    written, total = 0, plan.size

    def advance(size: int) -> None:
        nonlocal written
        written += size
        if on_progress:
            on_progress(written, total)

    with staged(destination, total) as folder:
        advance(plan.write_documents(folder))
        fill(folder, plan.regions, advance)
        manifest = plan.write_manifest(folder)
    mark_checked(destination, manifest)
    return manifest
