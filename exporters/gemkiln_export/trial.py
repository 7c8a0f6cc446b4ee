"""A stored model with another drafter, for as long as a measurement takes."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from gemkiln.store.integrity import mark_checked
from gemkiln.store.opening import open_bundle
from gemkiln_export.add_adapter import share_files
from gemkiln_export.add_drafter import with_drafter
from gemkiln_export.disk import staged
from gemkiln_export.drafters.checkpoint import DrafterCheckpoint
from gemkiln_export.plan import OnProgress, plan_drafter, save_manifest, write_files
from gemkiln_export.synthetic import bench_folder


@contextmanager
def trial_bundle(
    folder: Path, drafter: DrafterCheckpoint, on_progress: OnProgress | None
) -> Iterator[Path]:
    """It shares the model's files, and the model itself does not change."""
    base = open_bundle(folder, with_drafter=False)
    bare = base.manifest
    plan = plan_drafter(
        drafter, base.model.text, bare.precision, base.embedding_element, bare.target
    )
    stamped = open_bundle(folder).manifest
    try:
        with bench_folder() as scratch:
            with staged(trial := scratch / "trial", plan.size) as work:
                share_files(base, bare.files, work, plan.size)
                write_files([plan], work, on_progress)
                save_manifest(manifest := with_drafter(bare, drafter, work), work)
            mark_checked(trial, manifest)
            yield trial
    finally:
        mark_checked(base.folder, stamped)  # making or removing a link outdates a file's stamp
